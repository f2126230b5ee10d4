//! Lines: a session's control sockets, one on each of its ways. It is up while any of them is.
//!
//! Every message goes on every line, so a cut one loses nothing. A line that falls silent is parked: it is no longer
//! used, and it is not closed, because a hang-up on any line in use ends the whole session.

use super::{Session, State};
use crate::{
    channel,
    message::{Control, Purpose},
    poller::await_ready,
    spawn,
    switchboard::{Change, Shared},
};
use farside_verbs_core::{Error, Result, sync::lock};
use rustix::event::PollFlags;
use std::{
    io::{
        self,
        ErrorKind::{BrokenPipe, HostUnreachable, NetworkUnreachable, TimedOut, WouldBlock},
    },
    os::fd::{AsFd, BorrowedFd, OwnedFd},
    sync::{Arc, atomic::Ordering},
    time::{Duration, Instant},
};

/// How long a line has to connect.
const PATIENCE: Duration = Duration::from_secs(3);
const MAX_PARKED: usize = 4;
/// The longest pause between tries of a way that has never worked.
const MAX_PAUSE: Duration = Duration::from_secs(600);

#[derive(Default)]
pub(super) struct Line {
    socket: Option<Arc<OwnedFd>>,
    /// Sockets that the peer may still take for this line.
    parked: Vec<Arc<OwnedFd>>,
    dialling: bool,
    has_worked: bool,
    /// When it last failed to connect, and the pause after that.
    failure: Option<(Instant, Duration)>,
}

impl Line {
    fn park(&mut self, socket: Option<Arc<OwnedFd>>) {
        self.parked.extend(socket);
        self.parked.drain(..self.parked.len().saturating_sub(MAX_PARKED));
    }
}

impl State {
    fn sockets(&self) -> impl Iterator<Item = &Arc<OwnedFd>> {
        self.lines.iter().filter_map(|line| line.socket.as_ref())
    }

    fn line_of(&self, socket: &Arc<OwnedFd>) -> Option<usize> {
        self.lines.iter().position(|line| line.socket.as_ref().is_some_and(|ours| Arc::ptr_eq(ours, socket)))
    }

    /// A bit for each way that has a line.
    fn lined(&self) -> u32 {
        self.lines.iter().enumerate().map(|(way, line)| u32::from(line.socket.is_some()) << way).sum()
    }
}

impl Session {
    /// A control socket, while one is connected.
    pub(super) fn socket(&self) -> Option<Arc<OwnedFd>> {
        lock(&self.state).sockets().next().cloned()
    }

    /// As [`Session::is_up`], but it asks the kernel, which may know of a hang-up that the control thread has yet to see.
    pub fn check_up(self: &Arc<Self>) -> bool {
        let has_hung_up = |socket: &&Arc<OwnedFd>| await_ready(socket.as_fd(), PollFlags::RDHUP, Some(Duration::ZERO));
        let closed = lock(&self.state).sockets().find(has_hung_up).cloned();
        if let Some(socket) = closed {
            self.end(Some(&socket), self.lost("the connection was closed"), false);
        }
        self.is_up()
    }

    /// Ends the connection; if `only` is given, only if that is still a line in use.
    pub(crate) fn end(self: &Arc<Self>, only: Option<&Arc<OwnedFd>>, error: Error, for_good: bool) {
        let mut state = lock(&self.state);
        let current = only.is_none_or(|only| state.line_of(only).is_some());
        if state.closed || !current || (state.lined() == 0 && !for_good) {
            return;
        }
        for socket in state.lines.iter_mut().flat_map(|line| line.parked.drain(..).chain(line.socket.take())) {
            // This also has the switchboard's thread drop its hold.
            let _ = rustix::net::shutdown(&socket, rustix::net::Shutdown::Both);
        }
        state.closed = for_good;
        state.last_loss = Some(error.clone());
        state.waiting.clear();
        state.callbacks.forget();
        self.credit.refund(u64::MAX);
        // Relaxed, here and below: these are hints that mirror the state, whose lock we hold.
        self.lined.store(0, Ordering::Relaxed);
        self.losses.fetch_add(1, Ordering::Relaxed);
        drop(state);
        if let Some(board) = self.board.upgrade() {
            board.tell(self, Change::Lost(error));
        }
    }

    /// Gives up the line on `socket`. That ends the session, unless the fault is the network's and another line is left.
    pub(crate) fn end_line(self: &Arc<Self>, socket: &Arc<OwnedFd>, cause: &io::Error) {
        let mut state = lock(&self.state);
        let is_cut = [TimedOut, WouldBlock, HostUnreachable, NetworkUnreachable].contains(&cause.kind());
        if let Some(way) = state.line_of(socket).filter(|_| is_cut && state.sockets().count() > 1) {
            let socket = state.lines[way].socket.take();
            state.lines[way].park(socket);
            self.lined.store(state.lined(), Ordering::Relaxed);
            return;
        }
        drop(state);
        self.end(Some(socket), self.lost(cause), false);
    }

    /// Starts the connection afresh, with `socket` as its one line, unless the session is closed.
    pub(crate) fn begin(self: &Arc<Self>, board: &Shared, socket: &Arc<OwnedFd>) -> Result<()> {
        self.lose(self.lost("it gave up on us, and has connected again"));
        let mut state = lock(&self.state);
        if state.closed {
            drop(state);
            return Err(self.last_loss());
        }
        (state.credit_given, state.credit_taken) = (0, 0);
        state.callbacks.forget();
        state.lines.iter_mut().for_each(|line| line.failure = None);
        self.install(&mut state, self.ways.of(socket), socket);
        drop(state);
        board.tell(self, Change::Joined);
        Ok(())
    }

    fn install(&self, state: &mut State, way: usize, socket: &Arc<OwnedFd>) {
        let line = &mut state.lines[way];
        (line.parked, line.has_worked) = (Vec::from_iter(line.socket.replace(socket.clone())), true);
        self.lined.store(state.lined(), Ordering::Relaxed);
    }

    /// Adds a line to the connection that began after that many `losses`. Returns whether that connection still lasts.
    pub(crate) fn add_line(self: &Arc<Self>, way: usize, socket: &Arc<OwnedFd>, losses: u64) -> bool {
        let mut state = lock(&self.state);
        if state.lined() == 0 || self.losses() != losses || way >= state.lines.len() {
            return false;
        }
        self.install(&mut state, way, socket);
        let given = state.credit_given;
        drop(state);
        // The lines that it went on may all have been cut.
        self.send(&Control::Credit(given), None);
        true
    }

    /// Dials the lines that are missing, each on a thread of its own, if this side can.
    pub(crate) fn keep_lines(self: &Arc<Self>) {
        for way in self.ways.numbers().filter(|way| self.dialled() && self.is_up() && !self.has_line(*way)) {
            let mut state = lock(&self.state);
            let line = &mut state.lines[way];
            if line.dialling || line.failure.is_some_and(|(when, pause)| !line.has_worked && when.elapsed() < pause) {
                continue;
            }
            let session = self.clone();
            line.dialling = spawn("farside-dial", move || {
                let outcome = session.dial_line(way);
                let line = &mut lock(&session.state).lines[way];
                let pause = line.failure.map_or(PATIENCE, |(_, pause)| (2 * pause).min(MAX_PAUSE));
                (line.dialling, line.failure) = (false, outcome.is_err().then(|| (Instant::now(), pause)));
            })
            .is_ok();
        }
    }

    fn dial_line(self: &Arc<Self>, way: usize) -> io::Result<()> {
        let (losses, deadline) = (self.losses(), Instant::now() + PATIENCE);
        let mut channel = self.dial(Some(way), deadline).map_err(io::Error::other)?;
        channel.send(&Purpose::Line { token: self.token, way }, None)?;
        // The peer uses the line as soon as it has it, and would take a hang-up for the end of the session.
        let (answer, socket) = (channel.receive::<Control>(deadline), channel.socket().clone());
        match self.board.upgrade().filter(|_| answer.is_ok() && self.add_line(way, &socket, losses)) {
            Some(board) => board.watch(self, channel).map_err(io::Error::other)?,
            None => lock(&self.state).lines[way].park(Some(socket)),
        }
        answer.map(drop)
    }

    /// Sends on every line. A failure gives that line up.
    pub(crate) fn send(self: &Arc<Self>, message: &Control, file: Option<BorrowedFd<'_>>) {
        self.send_on(|_| true, message, file);
    }

    /// Sends on the lines whose sockets `which` picks.
    pub(crate) fn send_on(
        self: &Arc<Self>,
        which: impl Fn(&Arc<OwnedFd>) -> bool,
        message: &Control,
        file: Option<BorrowedFd<'_>>,
    ) {
        let send = |socket: &Arc<OwnedFd>| Some((channel::send(socket.as_fd(), message, file).err()?, socket.clone()));
        let failures: Vec<_> = lock(&self.state).sockets().filter(|socket| which(socket)).filter_map(send).collect();
        // A peer that hung up may have said goodbye first, which the switchboard has yet to read.
        for (cause, socket) in failures.iter().filter(|(cause, _)| cause.kind() != BrokenPipe) {
            self.end_line(socket, cause);
        }
    }

    /// Counts `bytes` that were held as consumed, and tells the peer now and then.
    pub fn consume(self: &Arc<Self>, bytes: u64) {
        if let Some(owed) = self.credit.consume(bytes) {
            let mut state = lock(&self.state);
            state.credit_given += owed;
            let given = state.credit_given;
            drop(state);
            self.send(&Control::Credit(given), None);
        }
    }

    /// Takes [`Control::Credit`] that came on `socket`, and returns whether any of it was new.
    pub(crate) fn take_credit(&self, socket: &Arc<OwnedFd>, total: u64) -> bool {
        let mut state = lock(&self.state);
        let new = state.line_of(socket).map_or(0, |_| total.saturating_sub(state.credit_taken));
        state.credit_taken += new;
        self.credit.refund(new);
        new > 0
    }
}
