//! What a session asks of its peer: sockets for links, and the files behind regions.

use super::Session;
use crate::{
    Channel, LinkReply, LinkRequest, Way,
    dial::{Ends, dial, failure, race},
    message::{Control, Purpose},
};
use farside_verbs_core::{Error, ErrorKind, Result, sync::lock};
use std::{
    net::SocketAddr,
    os::fd::{BorrowedFd, OwnedFd},
    sync::{Arc, mpsc},
    time::{Duration, Instant},
};

/// What a thread waits for after sending a ticket.
pub(crate) enum Answer {
    Socket(Channel),
    Shared { live: bool, file: Option<OwnedFd> },
}

/// How to get the socket for a link.
#[derive(Clone, Copy, Debug, Default)]
pub struct Call {
    /// By TCP over the way with this number. Otherwise any way will do, and on one host the Unix socket.
    pub way: Option<usize>,
    /// Gives up after this long, if that is sooner than the engine's timeout.
    pub patience: Option<Duration>,
}

impl Session {
    /// Brings a lost session back if this side can, and returns the deadline for what follows.
    fn ensure_up(self: &Arc<Self>) -> Result<Instant> {
        let board = self.board.upgrade().ok_or_else(|| self.last_loss())?;
        let deadline = Instant::now() + board.hello.timeout;
        if self.is_up() {
            return Ok(deadline);
        }
        let _alone = lock(&self.redial);
        if !self.is_up() {
            if !self.dialled() || self.is_closed() {
                return Err(self.last_loss());
            }
            let mut channel = self.dial(None, deadline)?;
            let introduced = board.introduce(&mut channel, self.token, &self.routes, deadline);
            introduced.map_err(|cause| failure(&self.label, &cause))?;
            board.adopt(self, channel)?;
        }
        Ok(deadline)
    }

    /// An authenticated socket, as [`Call::way`] says.
    pub(super) fn dial(&self, way: Option<usize>, deadline: Instant) -> Result<Channel> {
        let address = self.address.as_ref().ok_or_else(|| self.lost("it asked us to dial, and we have no address"))?;
        let port = address.sockets.first().map_or(0, SocketAddr::port);
        let ends = |way: usize| match self.ways.listed.get(way) {
            // A socket that is bound first takes a port for itself alone, so that is left to the ways that need it.
            Some(Way { ours, theirs }) => {
                Some(Ends { from: (way != self.ways.first).then_some(ours.ip), to: (theirs.ip, port).into() })
            }
            // Loopback is last.
            None => self.tcp.or(address.sockets.last().copied()).map(|to| Ends { from: None, to }),
        };
        let one = match way {
            Some(way) => Some(ends(way).ok_or_else(|| self.lost("it listens on no TCP port"))?),
            None if self.tcp.is_none() => None,
            None if self.ways.numbers().count() == 1 => self.tcp.map(|to| Ends { from: None, to }),
            None => {
                let (mut numbers, last) = (Vec::from_iter(self.ways.numbers()), lock(&self.state).last_way);
                numbers.sort_by_key(|way| (*way != last, !self.has_line(*way)));
                let channel = race(address, &self.label, numbers.into_iter().filter_map(ends).collect(), deadline)?;
                lock(&self.state).last_way = self.ways.of(channel.socket());
                return Ok(channel);
            }
        };
        dial(address, one, deadline).map_err(|cause| match failure(&self.label, &cause) {
            error if way.is_some() && self.tcp.is_none() && cause.kind() == std::io::ErrorKind::NetworkUnreachable => {
                Error::new(ErrorKind::Unavailable, format!("{error}; bring the loopback interface up, or use shm"))
            }
            error => error,
        })
    }

    /// A fresh socket that says `purpose`.
    pub(super) fn dial_for(&self, purpose: &Purpose, way: Option<usize>, deadline: Instant) -> Result<Channel> {
        let channel = self.dial(way, deadline)?;
        channel.send(purpose, None).map_err(|cause| failure(&self.label, &cause))?;
        Ok(channel)
    }

    pub(super) fn deadline(self: &Arc<Self>, call: Call) -> Result<Instant> {
        let deadline = self.ensure_up()?;
        Ok(call
            .patience
            .and_then(|patience| Instant::now().checked_add(patience))
            .map_or(deadline, |d| d.min(deadline)))
    }

    /// Asks the peer for a link on a fresh socket. It blocks for at most the engine's timeout, and the reply is
    /// [`LinkReply::NotYet`] only if it stayed so for all that time.
    pub fn request_link(
        self: &Arc<Self>,
        request: &LinkRequest,
        file: Option<BorrowedFd<'_>>,
        call: Call,
    ) -> Result<(LinkReply, Channel)> {
        let (deadline, Call { way, patience }) = (self.deadline(call)?, call);
        let mut pause = Duration::from_micros(500);
        loop {
            let mut channel = if self.dialled() {
                self.dial_for(&Purpose::Link { token: self.token }, way, deadline)?
            } else {
                match self.ask(|ticket| Control::CallBack { ticket, way, patience }, deadline)? {
                    Some(Answer::Socket(channel)) => channel,
                    Some(Answer::Shared { .. }) => return Err(self.lost("it answered another question")),
                    None => return Err(self.lost("it could not open another socket to us; its log says why")),
                }
            };
            let reply = channel.send(request, file).and_then(|()| channel.receive(deadline));
            match reply.map_err(|cause| failure(&self.label, &cause))? {
                LinkReply::NotYet if Instant::now() + 2 * pause < deadline => std::thread::sleep(pause),
                reply => return Ok((reply, channel)),
            }
            pause = (2 * pause).min(Duration::from_millis(50));
        }
    }

    /// Asks the peer for the file behind the region with `key`. It is `None` if the peer shares none, or if this
    /// process has no descriptor to spare.
    pub fn request_file(self: &Arc<Self>, key: u64) -> Result<Option<OwnedFd>> {
        match self.ask(|ticket| Control::Share { ticket, key }, self.ensure_up()?)? {
            Some(Answer::Shared { live: true, file }) => Ok(file),
            Some(Answer::Shared { live: false, .. }) => Err(self.stale()),
            Some(Answer::Socket(_)) | None => Err(self.lost("it answered another question")),
        }
    }

    fn ask(self: &Arc<Self>, question: impl FnOnce(u64) -> Control, deadline: Instant) -> Result<Option<Answer>> {
        let (sender, answer) = mpsc::channel();
        let mut state = lock(&self.state);
        state.tickets += 1;
        let ticket = state.tickets;
        state.waiting.extend(self.is_up().then_some((ticket, sender)));
        drop(state);
        self.send(&question(ticket), None);
        let answer = answer.recv_timeout(deadline.saturating_duration_since(Instant::now()));
        lock(&self.state).waiting.remove(&ticket);
        answer.map_err(|why| match why {
            mpsc::RecvTimeoutError::Timeout => self.lost("no answer came in time"),
            mpsc::RecvTimeoutError::Disconnected => self.last_loss(),
        })
    }

    /// Ends the wait for `ticket`; with `None` if the peer declines.
    pub(crate) fn answer(&self, ticket: u64, answer: Option<Answer>) {
        if let Some(asker) = lock(&self.state).waiting.remove(&ticket) {
            // The asker may have given up.
            let _ = asker.send(answer);
        }
    }
}
