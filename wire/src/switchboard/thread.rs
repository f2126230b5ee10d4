//! The control thread: it admits callers, reads control messages, and keeps the heartbeats. It never blocks on a peer.

use super::{Change, Shared, engine_closed};
use crate::{
    Channel, Poller, Readiness, Session,
    handshake::{self, Expected},
    message::{Control, Purpose, Token},
    session::Answer,
    spawn,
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
/// With this many callers yet to prove the secret, the oldest makes room for the next, once it has had `FAIR_TIME`.
const MAX_STRANGERS: usize = 128;
const FAIR_TIME: Duration = Duration::from_secs(1);
/// How long the listening sockets rest when there is no room for another caller.
const REST: Duration = Duration::from_millis(5);
const MIN_HEARTBEAT: Duration = Duration::from_millis(2);

pub(super) struct Thread {
    shared: Arc<Shared>,
    poller: Poller,
    listening: Vec<OwnedFd>,
    resting: bool,
    calls: Slab<Call>,
    strangers: usize,
    /// Sessions that others dialled. A lost one can come back for as long as somebody holds it.
    accepted: HashMap<Token, Weak<Session>>,
    next_review: Option<Instant>,
}

struct Call {
    channel: Channel,
    stage: Stage,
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
}

impl Thread {
    pub(super) fn new(shared: Arc<Shared>, listening: Vec<OwnedFd>) -> Result<Self> {
        let poller = Poller::new()?;
        poller.add(&shared.bell, BELL, Readiness::Readable)?;
        for socket in &listening {
            // The kernel cuts the backlog to its own limit.
            let ready = rustix::io::ioctl_fionbio(socket, true).and_then(|()| net::listen(socket, i32::MAX));
            ready.map_err(|cause| Error::os("listen", cause))?;
        }
        let (calls, accepted) = Default::default();
        Ok(Self { shared, poller, listening, resting: true, calls, strangers: 0, accepted, next_review: None })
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
            self.insert(channel, stage);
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

    fn insert(&mut self, channel: Channel, stage: Stage) {
        let call = Call { channel, stage, heard: Instant::now() };
        self.review_by(call.heard + self.shared.hello.timeout);
        self.strangers += usize::from(call.is_stranger());
        let key = self.calls.insert(call);
        if let Err(error) = self.poller.add(self.calls[key].channel.socket(), key, Readiness::Readable) {
            self.hang_up(key, &io::Error::other(error));
        }
    }

    fn remove(&mut self, key: usize) -> Call {
        let call = self.calls.remove(key);
        self.strangers -= usize::from(call.is_stranger());
        self.poller.remove(call.channel.socket());
        call
    }

    fn hang_up(&mut self, key: usize, cause: &io::Error) {
        let call = self.remove(key);
        match call.stage {
            Stage::Control { session, .. } => session.end(Some(call.channel.socket()), session.lost(cause), false),
            _ => tracing::debug!(from = ?call.channel.tcp, %cause, "refused a connection"),
        }
    }

    fn accept(&mut self, index: usize) {
        if self.strangers >= MAX_STRANGERS {
            let oldest = self.calls.iter().filter(|(_, call)| call.is_stranger()).min_by_key(|(_, call)| call.heard);
            match oldest.filter(|(_, call)| call.heard.elapsed() >= FAIR_TIME) {
                Some((key, _)) => self.hang_up(key, &io::Error::other("it was too slow to prove the secret")),
                None => return self.rest(),
            }
        }
        match net::acceptfrom_with(&self.listening[index], net::SocketFlags::CLOEXEC) {
            Ok((socket, from)) => {
                if let Ok(channel) = Channel::new(socket, from.and_then(|from| from.try_into().ok())) {
                    self.insert(channel, Stage::Knock);
                }
            }
            Err(Errno::AGAIN | Errno::INTR | Errno::CONNABORTED) => {}
            Err(cause) => {
                tracing::debug!(error = %Error::os("accept a connection", cause));
                self.rest();
            }
        }
    }

    /// Leaves callers in the kernel's backlog for a moment, rather than spin on them.
    fn rest(&mut self) {
        self.listening.iter().for_each(|socket| self.poller.remove(socket));
        self.resting = true;
        self.review_by(Instant::now() + REST);
    }

    /// Sends the heartbeats that are due, and hangs up on the silent.
    fn review(&mut self) {
        self.next_review = None;
        if std::mem::take(&mut self.resting) {
            let watch = |(index, socket)| self.poller.add(socket, LISTENING + index, Readiness::Readable);
            if self.listening.iter().enumerate().try_for_each(watch).is_err() {
                self.rest();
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
                self.hang_up(key, &io::Error::other(format!("nothing came from it for {timeout:?}")));
            }
            let Some(call) = self.calls.get_mut(key) else { continue };
            let mut due = call.heard + timeout;
            if let Stage::Control { session, next_beat } = &mut call.stage {
                // Beating early lets one review serve many sessions.
                let interval = heartbeat(session);
                if *next_beat <= now + interval / 2 {
                    session.send(&Control::Heartbeat, None);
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
        let Call { channel, stage, heard } = &mut self.calls[key];
        match stage {
            Stage::Knock => {
                let Some(knock) = channel.try_receive()? else { return Ok(None) };
                *stage = Stage::Proof(handshake::challenge(channel, &self.shared.address.secret, &knock)?);
            }
            Stage::Proof(expected) => {
                let Some(proof) = channel.try_receive()? else { return Ok(None) };
                expected.check(channel, &proof)?;
                *stage = Stage::Purpose;
                self.strangers -= 1;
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
        let (Purpose::Session { token, .. } | Purpose::Link { token } | Purpose::CalledBack { token, .. }) = purpose;
        let known = self.accepted.get(&token).and_then(Weak::upgrade);
        let connected =
            || known.clone().filter(|session| session.is_up()).ok_or_else(|| io::Error::other("no session"));
        match purpose {
            Purpose::Session { hello, .. } => {
                let channel = &self.calls[key].channel;
                let known = known.filter(|session| !session.is_closed());
                let session = known.unwrap_or_else(|| Session::new(&self.shared, token, hello, channel.tcp, None));
                channel.send(&self.shared.hello, None)?;
                session.begin(&self.shared, channel.socket()).map_err(io::Error::other)?;
                self.accepted.insert(token, Arc::downgrade(&session));
                self.calls[key].stage = self.control_stage(session);
            }
            Purpose::Link { .. } => self.calls[key].stage = Stage::LinkRequest(connected()?),
            Purpose::CalledBack { ticket, .. } => connected()?.answer(ticket, Answer::Socket(self.remove(key).channel)),
        }
        Ok(())
    }
}

/// How often `session` must hear from us.
fn heartbeat(session: &Session) -> Duration {
    (session.hello().timeout / 4).clamp(MIN_HEARTBEAT, Duration::from_secs(60))
}

fn obey(shared: &Arc<Shared>, session: &Arc<Session>, channel: &mut Channel, message: Control) {
    match message {
        Control::Heartbeat => {}
        Control::Goodbye => session.end(Some(channel.socket()), session.lost("it closed the connection"), true),
        Control::CallBack { ticket } => {
            let (shared, session) = (shared.clone(), session.clone());
            let started = spawn("farside-dial", move || match session.call_back(ticket) {
                Ok((request, channel)) => shared.pass_on(&session, request, channel),
                Err(error) => tracing::debug!(%error, "could not call back"),
            });
            if let Err(error) = started {
                tracing::warn!(%error, "could not call back");
            }
        }
        Control::Share { ticket, key } => {
            let file = shared.exports.file(key).filter(|_| channel.tcp.is_none());
            let live = shared.exports.is_live(key);
            session.send(&Control::Shared { ticket, live }, file.as_ref().map(AsFd::as_fd));
        }
        Control::Shared { ticket, live } => session.answer(ticket, Answer::Shared { live, file: channel.take_file() }),
        Control::Credit(bytes) => {
            session.credit().refund(bytes);
            shared.tell(session, Change::Credited);
        }
    }
}
