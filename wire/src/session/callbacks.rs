//! Dialling for a peer that wants a link to us, and may not be able to dial us itself.

use super::{Call, Session};
use crate::{
    dial::failure,
    message::{Control, Purpose},
    spawn,
};
use farside_verbs_core::{Result, sync::lock};
use std::{collections::VecDeque, sync::Arc};

/// How many requests are remembered, so that each is answered once though it comes on every line.
const KEPT: usize = 256;
/// The most threads that dial for one peer. There are many, since each may be waiting on a rail that is cut.
const MAX_THREADS: usize = 64;
/// The most requests that wait for one of those. Further ones are declined.
const MAX_WAITING: usize = 4096;

/// A peer's [`Control::CallBack`]s, by their tickets.
#[derive(Default)]
pub(super) struct Callbacks {
    latest: VecDeque<u64>,
    waiting: VecDeque<(u64, Call)>,
    threads: usize,
}

impl Callbacks {
    /// Drops the requests of a connection that has ended.
    pub fn forget(&mut self) {
        (self.latest, self.waiting) = Default::default();
    }
}

impl Session {
    /// Has a thread answer [`Control::CallBack`], unless that has come on another line already.
    pub(crate) fn call_back(self: &Arc<Self>, ticket: u64, call: Call) {
        let mut state = lock(&self.state);
        let callbacks = &mut state.callbacks;
        if callbacks.latest.contains(&ticket) {
            return;
        }
        if self.ways.numbers().count() > 1 {
            callbacks.latest.push_front(ticket);
            callbacks.latest.truncate(KEPT);
        }
        if callbacks.threads < MAX_THREADS {
            let session = self.clone();
            match spawn("farside-dial", move || session.work_off_callbacks()) {
                Ok(_) => callbacks.threads += 1,
                Err(error) => tracing::warn!(%error, "could not call back"),
            }
        }
        if callbacks.threads > 0 && callbacks.waiting.len() < MAX_WAITING {
            return callbacks.waiting.push_back((ticket, call));
        }
        drop(state);
        self.send(&Control::NoCall { ticket }, None);
    }

    fn work_off_callbacks(self: &Arc<Self>) {
        let next = || {
            let callbacks = &mut lock(&self.state).callbacks;
            callbacks.threads -= usize::from(callbacks.waiting.is_empty());
            callbacks.waiting.pop_front()
        };
        while let Some((ticket, call)) = next() {
            if let Err(error) = self.dial_back(ticket, call) {
                tracing::debug!(%error, "could not call back");
            }
        }
    }

    /// Dials, and passes on the request that comes on the new socket. If there can be no such socket, it tells the peer.
    fn dial_back(self: &Arc<Self>, ticket: u64, call: Call) -> Result<()> {
        let deadline = self.deadline(call)?;
        let dialled = self.dial_for(&Purpose::CalledBack { token: self.token, ticket }, call.way, deadline);
        let mut channel = dialled.inspect_err(|_| self.send(&Control::NoCall { ticket }, None))?;
        let request = channel.receive(deadline).map_err(|cause| failure(&self.label, &cause))?;
        if let Some(board) = self.board.upgrade() {
            board.pass_on(self, request, channel);
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{Change, Channel, Hello, LinkRequest, Listener, Switchboard, session::Answer};
    use farside_verbs_core::EngineId;
    use std::{sync::mpsc, time::Duration};

    const PATIENCE: Duration = Duration::from_secs(60);

    struct Host(mpsc::Sender<Arc<Session>>);

    impl Listener for Host {
        fn link_requested(&self, _: &Arc<Session>, _: LinkRequest, _: Channel) {}

        fn choose_ways(&self, _: &Hello, _: &Hello) -> Vec<(usize, usize)> {
            Vec::new()
        }

        fn changed(&self, session: &Arc<Session>, _: Change) {
            let _ = self.0.send(session.clone());
        }
    }

    #[test]
    fn requests_wait_for_a_bounded_number_of_threads_and_a_flood_is_declined() {
        let (sender, sessions) = mpsc::channel();
        let host = Arc::new(Host(sender));
        let [dialler, listener] = [1, 2].map(|id| {
            let (name, domains, interfaces, routes) = Default::default();
            let hello = Hello { engine: EngineId(id), name, timeout: PATIENCE, domains, interfaces, routes };
            Switchboard::new(hello, None, Arc::default(), Arc::<Host>::downgrade(&host)).unwrap()
        });
        let ours = dialler.connect(listener.address(), &[]).unwrap();
        let (theirs, (sender, answers)) =
            (sessions.iter().find(|session| !session.dialled()).unwrap(), mpsc::channel());
        let request = |ticket: usize| {
            lock(&theirs.state).waiting.insert(ticket as u64, sender.clone());
            ours.call_back(ticket as u64, Call::default());
        };
        let answer = || answers.recv_timeout(PATIENCE).unwrap();

        // A thread is busy for as long as its socket is open and silent.
        (0..MAX_THREADS).for_each(request);
        let mut sockets = Vec::from_iter((0..MAX_THREADS).map(|_| answer().unwrap()));
        (MAX_THREADS..=MAX_THREADS + MAX_WAITING).for_each(request);
        assert!(answer().is_none());
        assert_eq!(lock(&ours.state).callbacks.threads, MAX_THREADS);
        sockets.pop();
        assert!(matches!(answer(), Some(Answer::Socket(_))));
    }
}
