//! The control thread: it admits callers, reads control messages, and keeps the heartbeats. It never blocks on a peer.

use super::{Change, Shared, engine_closed};
use crate::{
    Channel, Poller, Readiness, Session,
    handshake::{self, Expected},
    message::{Control, Purpose, Token},
    session::{self, Answer},
};
use farside_verbs_core::{Error, Result, sync::lock};
use rustix::{io::Errno, net};
use slab::Slab;
use std::{
    collections::HashMap,
    io,
    os::fd::{AsFd, OwnedFd},
    sync::{Arc, Weak},
    time::{Duration, Instant},
};

const BELL: usize = usize::MAX;
/// The first of the listening sockets' tokens.
const LISTENING: usize = usize::MAX - 8;
/// With this many callers on one listening socket yet to prove the secret, one that has had fair time makes room for
/// the next: `KNOCK_TIME` to knock, which an honest one does as it connects, or `PROOF_TIME` for a round trip.
const MAX_STRANGERS: usize = 128;
const KNOCK_TIME: Duration = Duration::from_millis(20);
const PROOF_TIME: Duration = Duration::from_millis(500);
/// How long the listening sockets rest when there is no room for another caller.
const REST: Duration = Duration::from_millis(5);
const MIN_HEARTBEAT: Duration = Duration::from_millis(2);

pub(super) struct Thread {
    shared: Arc<Shared>,
    poller: Poller,
    listening: Vec<Arc<OwnedFd>>,
    /// Which of `listening` are not being watched.
    resting: [bool; 2],
    calls: Slab<Call>,
    /// By the socket that they called.
    strangers: [usize; 2],
    /// Sessions that others dialled. A lost one can come back for as long as somebody holds it.
    accepted: HashMap<Token, Weak<Session>>,
    next_review: Option<Instant>,
}

struct Call {
    channel: Channel,
    stage: Stage,
    /// The listening socket that took it, if one did.
    door: usize,
    /// When the call came; for a session, when we last heard from it.
    heard: Instant,
}

/// What a call has to say next.
enum Stage {
    Knock,
    Proof(Expected),
    Purpose,
    LinkRequest(Arc<Session>),
    Control { session: Arc<Session>, next_beat: Instant },
}

impl Call {
    fn is_stranger(&self) -> bool {
        matches!(self.stage, Stage::Knock | Stage::Proof(_))
    }

    fn is_slow(&self, now: Instant) -> bool {
        self.is_stranger()
            && self.heard + if matches!(self.stage, Stage::Knock) { KNOCK_TIME } else { PROOF_TIME } <= now
    }
}

impl Thread {
    pub(super) fn new(shared: Arc<Shared>, listening: Vec<Arc<OwnedFd>>) -> Result<Self> {
        let poller = Poller::new()?;
        poller.add(&shared.bell, BELL, Readiness::Readable)?;
        for socket in &listening {
            // The kernel cuts the backlog to its own limit.
            let ready = rustix::io::ioctl_fionbio(socket, true).and_then(|()| net::listen(socket, i32::MAX));
            ready.map_err(|cause| Error::os("listen", cause))?;
        }
        let (calls, accepted) = Default::default();
        Ok(Self {
            shared,
            poller,
            listening,
            resting: [true; 2],
            calls,
            strangers: [0; 2],
            accepted,
            next_review: None,
        })
    }

    pub(super) fn run(mut self) {
        let mut ready = Vec::new();
        self.review();
        loop {
            let timeout = self.next_review.map(|review| review.saturating_duration_since(Instant::now()));
            self.poller.wait(timeout, |token| ready.push(token));
            for token in ready.drain(..) {
                match token {
                    BELL if !self.take_adopted() => return self.close(),
                    BELL => {}
                    LISTENING.. => self.accept(token - LISTENING),
                    key => self.read(key),
                }
            }
            if self.next_review.is_some_and(|review| review <= Instant::now()) {
                self.review();
            }
        }
    }

    fn close(self) {
        for (_, call) in self.calls {
            if let Stage::Control { session, .. } = call.stage {
                session.close(engine_closed());
            }
        }
    }

    /// Returns false once the switchboard is closed.
    fn take_adopted(&mut self) -> bool {
        self.shared.bell.silence();
        let Some(adopted) = lock(&self.shared.adopted).as_mut().map(std::mem::take) else { return false };
        for (session, channel) in adopted {
            let stage = self.control_stage(session);
            self.insert(channel, stage, 0);
        }
        true
    }

    fn control_stage(&mut self, session: Arc<Session>) -> Stage {
        let next_beat = Instant::now() + heartbeat(&session);
        self.review_by(next_beat);
        Stage::Control { session, next_beat }
    }

    fn review_by(&mut self, when: Instant) {
        self.next_review = Some(self.next_review.map_or(when, |review| review.min(when)));
    }

    fn insert(&mut self, channel: Channel, stage: Stage, door: usize) {
        let call = Call { channel, stage, door, heard: Instant::now() };
        self.review_by(call.heard + self.shared.hello.timeout);
        self.strangers[door] += usize::from(call.is_stranger());
        let key = self.calls.insert(call);
        if let Err(error) = self.poller.add(self.calls[key].channel.socket(), key, Readiness::Readable) {
            self.hang_up(key, &io::Error::other(error));
        }
    }

    fn remove(&mut self, key: usize) -> Call {
        let call = self.calls.remove(key);
        self.strangers[call.door] -= usize::from(call.is_stranger());
        self.poller.remove(call.channel.socket());
        call
    }

    fn hang_up(&mut self, key: usize, cause: &io::Error) {
        let call = self.remove(key);
        match call.stage {
            Stage::Control { session, .. } => session.end_line(call.channel.socket(), cause),
            _ => tracing::debug!(from = ?call.channel.tcp, %cause, "refused a connection"),
        }
    }

    fn accept(&mut self, index: usize) {
        if self.strangers[index] >= MAX_STRANGERS {
            let now = Instant::now();
            let slow = |call: &Call| call.door == index && call.is_slow(now);
            for key in self.calls.iter().filter(|(_, call)| slow(call)).map(|(key, _)| key).collect::<Vec<_>>() {
                self.read(key);
                if self.calls.get(key).is_some_and(slow) {
                    self.hang_up(key, &io::Error::other("it was too slow to prove the secret"));
                }
            }
            if self.strangers[index] >= MAX_STRANGERS {
                return self.rest(index);
            }
        }
        match net::acceptfrom_with(&self.listening[index], net::SocketFlags::CLOEXEC) {
            Ok((socket, from)) => {
                if let Ok(channel) = Channel::new(socket, from.and_then(|from| from.try_into().ok())) {
                    self.insert(channel, Stage::Knock, index);
                }
            }
            Err(Errno::AGAIN | Errno::INTR | Errno::CONNABORTED) => {}
            Err(cause) => {
                tracing::debug!(error = %Error::os("accept a connection", cause));
                self.rest(index);
            }
        }
    }

    /// Leaves callers in the kernel's backlog for a moment, rather than spin on them.
    fn rest(&mut self, index: usize) {
        self.poller.remove(&self.listening[index]);
        self.resting[index] = true;
        self.review_by(Instant::now() + REST);
    }

    /// Sends the heartbeats that are due, and hangs up on the silent.
    fn review(&mut self) {
        self.next_review = None;
        for index in 0..self.listening.len() {
            if std::mem::take(&mut self.resting[index])
                && self.poller.add(&self.listening[index], LISTENING + index, Readiness::Readable).is_err()
            {
                self.rest(index);
            }
        }
        self.accepted.retain(|_, session| session.strong_count() > 0);
        let (now, timeout) = (Instant::now(), self.shared.hello.timeout);
        for key in self.calls.iter().map(|(key, _)| key).collect::<Vec<_>>() {
            let overdue = |calls: &Slab<Call>| calls.get(key).is_some_and(|call| call.heard + timeout <= now);
            if overdue(&self.calls) {
                // It may be we who were stopped, with its heartbeats waiting unread.
                self.read(key);
            }
            if overdue(&self.calls) {
                self.hang_up(
                    key,
                    &io::Error::new(io::ErrorKind::TimedOut, format!("nothing came from it for {timeout:?}")),
                );
            }
            let Some(call) = self.calls.get_mut(key) else { continue };
            let mut due = call.heard + timeout;
            if let Stage::Control { session, next_beat } = &mut call.stage {
                // Beating early lets one review serve many sessions.
                let interval = heartbeat(session);
                if *next_beat <= now + interval / 2 {
                    session.send_on(|socket| Arc::ptr_eq(socket, call.channel.socket()), &Control::Heartbeat, None);
                    session.keep_lines();
                    *next_beat = now + interval;
                }
                due = due.min(*next_beat);
            }
            self.review_by(due);
        }
    }

    /// Takes some messages of one call. If there are more, the poller reports it again.
    fn read(&mut self, key: usize) {
        for _ in 0..16 {
            match self.calls.contains(key).then(|| self.read_one(key)) {
                Some(Ok(Some(()))) => {}
                Some(Err(cause)) => return self.hang_up(key, &cause),
                Some(Ok(None)) | None => return,
            }
        }
    }

    fn read_one(&mut self, key: usize) -> io::Result<Option<()>> {
        let Call { channel, stage, door, heard } = &mut self.calls[key];
        match stage {
            Stage::Knock => {
                let Some(knock) = channel.try_receive()? else { return Ok(None) };
                *stage = Stage::Proof(handshake::challenge(channel, &self.shared.address.secret, &knock)?);
            }
            Stage::Proof(expected) => {
                let Some(proof) = channel.try_receive()? else { return Ok(None) };
                expected.check(channel, &proof)?;
                *stage = Stage::Purpose;
                self.strangers[*door] -= 1;
            }
            Stage::Purpose => {
                let Some(purpose) = channel.try_receive()? else { return Ok(None) };
                self.route(key, purpose)?;
            }
            Stage::LinkRequest(session) => {
                let Some(request) = channel.try_receive()? else { return Ok(None) };
                let session = session.clone();
                let channel = self.remove(key).channel;
                self.shared.pass_on(&session, request, channel);
            }
            Stage::Control { session, .. } => {
                let Some(message) = channel.try_receive()? else { return Ok(None) };
                *heard = Instant::now();
                obey(&self.shared, session, channel, message);
            }
        }
        Ok(Some(()))
    }

    fn route(&mut self, key: usize, purpose: Purpose) -> io::Result<()> {
        let (Purpose::Session { token, .. }
        | Purpose::Link { token }
        | Purpose::CalledBack { token, .. }
        | Purpose::Line { token, .. }) = purpose;
        let known = self.accepted.get(&token).and_then(Weak::upgrade);
        let connected =
            || known.clone().filter(|session| session.is_up()).ok_or_else(|| io::Error::other("no session"));
        match purpose {
            Purpose::Session { hello, .. } => {
                let channel = &self.calls[key].channel;
                let known = known.filter(|session| !session.is_closed());
                let answer = self.shared.answer(&hello);
                channel.send(&answer, None)?;
                let session =
                    known.unwrap_or_else(|| Session::new(&self.shared, token, [hello, answer], channel, None));
                session.begin(&self.shared, channel.socket()).map_err(io::Error::other)?;
                self.accepted.insert(token, Arc::downgrade(&session));
                self.calls[key].stage = self.control_stage(session);
            }
            Purpose::Line { way, .. } => {
                let (session, channel) = (connected()?, &self.calls[key].channel);
                channel.send(&Control::Heartbeat, None)?;
                session
                    .add_line(way, channel.socket(), session.losses())
                    .then_some(())
                    .ok_or_else(|| io::Error::other("no session"))?;
                self.calls[key].stage = self.control_stage(session);
            }
            Purpose::Link { .. } => self.calls[key].stage = Stage::LinkRequest(connected()?),
            Purpose::CalledBack { ticket, .. } => {
                connected()?.answer(ticket, Some(Answer::Socket(self.remove(key).channel)))
            }
        }
        Ok(())
    }
}

/// How often `session` must hear from us.
fn heartbeat(session: &Session) -> Duration {
    (session.hello().timeout / 4).clamp(MIN_HEARTBEAT, Duration::from_secs(60))
}

fn obey(shared: &Shared, session: &Arc<Session>, channel: &mut Channel, message: Control) {
    match message {
        Control::Heartbeat => {}
        Control::Goodbye => session.end(Some(channel.socket()), session.lost("it closed the connection"), true),
        Control::CallBack { ticket, way, patience } => session.call_back(ticket, session::Call { way, patience }),
        Control::Share { ticket, key } => {
            let file = shared.exports.file(key).filter(|_| channel.tcp.is_none());
            let live = shared.exports.is_live(key);
            session.send(&Control::Shared { ticket, live }, file.as_ref().map(AsFd::as_fd));
        }
        Control::Shared { ticket, live } => {
            session.answer(ticket, Some(Answer::Shared { live, file: channel.take_file() }))
        }
        Control::Credit(total) if session.take_credit(channel.socket(), total) => {
            shared.tell(session, Change::Unblocked)
        }
        Control::Credit(_) => {}
        Control::NoCall { ticket } => session.answer(ticket, None),
    }
}
