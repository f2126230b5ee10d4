//! One engine's standing connection to another.

mod callbacks;
mod calls;
mod lines;
mod strays;

use crate::{
    Address, Channel, Credit, Hello, Interface, Route, Tally, Way,
    message::{Control, Token},
    switchboard::Shared,
    ways::Ways,
};
use callbacks::Callbacks;
pub(crate) use calls::Answer;
pub use calls::Call;
use farside_verbs_core::{Error, ErrorKind, sync::lock};
use lines::Line;
use rustc_hash::FxHashMap;
use std::{
    net::SocketAddr,
    sync::{
        Arc, Mutex, Weak,
        atomic::{AtomicU32, AtomicU64, Ordering},
        mpsc,
    },
};
use strays::Strays;

/// A peer, with the control sockets that show it to be alive.
///
/// A session can be lost, which fails all work under way. The side that dialled brings it back by using it again,
/// unless it was closed.
pub struct Session {
    id: u64,
    token: Token,
    hello: Hello,
    /// For messages: `peer "name"`.
    label: String,
    tcp: Option<SocketAddr>,
    /// Known only to the side that dialled.
    address: Option<Address>,
    ways: Ways,
    /// The rails that the user of either end asked for, as this end sees them.
    routes: Vec<Route>,
    board: Weak<Shared>,
    credit: Credit,
    /// These two mirror `state`, and are written under its lock. They are relaxed hints for the data path, whose
    /// contexts are woken after each change and then look again. `lined` has a bit for each way that has a line.
    lined: AtomicU32,
    losses: AtomicU64,
    strays: Strays,
    tally: Tally,
    state: Mutex<State>,
    /// Held while dialling again, so that many threads make one connection.
    redial: Mutex<()>,
}

#[derive(Default)]
struct State {
    /// By way.
    lines: Vec<Line>,
    /// The way that last won a race.
    last_way: usize,
    /// The credit given back since the session was last connected, by us and to us.
    credit_given: u64,
    credit_taken: u64,
    callbacks: Callbacks,
    last_loss: Option<Error>,
    closed: bool,
    tickets: u64,
    waiting: FxHashMap<u64, mpsc::Sender<Option<Answer>>>,
}

impl Session {
    /// A session that `channel` begins, on which the dialler and then the listener said their `hellos`.
    pub(crate) fn new(
        board: &Arc<Shared>,
        token: Token,
        hellos: [Hello; 2],
        channel: &Channel,
        address: Option<Address>,
    ) -> Arc<Self> {
        static IDS: AtomicU64 = AtomicU64::new(0);
        let ways =
            Ways::new(board.choose_ways(hellos.each_ref()), hellos.each_ref(), address.is_some(), channel.socket());
        let [dialler, listener] = hellos;
        let (routes, hello) = match address {
            Some(_) => (dialler.routes, listener),
            None => (dialler.routes.iter().map(Route::reversed).collect(), dialler),
        };
        let lines = (0..=ways.listed.len()).map(|_| Line::default()).collect();
        Arc::new(Self {
            // Relaxed: only uniqueness matters.
            id: IDS.fetch_add(1, Ordering::Relaxed),
            token,
            label: format!("peer {:?}", hello.name),
            hello,
            tcp: channel.tcp,
            address,
            routes,
            board: Arc::downgrade(board),
            credit: Credit::default(),
            lined: AtomicU32::new(0),
            losses: AtomicU64::new(0),
            strays: Strays::default(),
            tally: Tally::default(),
            state: Mutex::new(State { lines, last_way: ways.first, ..State::default() }),
            ways,
            redial: Mutex::default(),
        })
    }

    /// A number that no other session of this process has.
    #[inline]
    pub fn id(&self) -> u64 {
        self.id
    }

    /// How the peer introduced itself.
    #[inline]
    pub fn hello(&self) -> &Hello {
        &self.hello
    }

    /// The peer as messages name it: `peer "decode-1"`.
    pub fn label(&self) -> &str {
        &self.label
    }

    /// The peer's end of the first control socket; `None` if that is a Unix socket, and so on this host.
    pub fn tcp(&self) -> Option<SocketAddr> {
        self.tcp
    }

    /// The interface at our end of the control socket, if that is connected by TCP.
    pub fn interface(&self) -> Option<String> {
        let ip = SocketAddr::try_from(rustix::net::getsockname(self.socket()?).ok()?).ok()?.ip().to_canonical();
        Interface::all().ok()?.into_iter().find(|interface| interface.ip == ip).map(|interface| interface.name)
    }

    /// The number of each way to the peer, with its interfaces if they are known. That of the first socket is first.
    pub fn ways(&self) -> impl Iterator<Item = (usize, Option<&Way>)> {
        self.ways.numbers().map(|number| (number, self.ways.listed.get(number)))
    }

    /// Whether heartbeats come over the way with that number. Within one host, those of any way stand for all.
    #[inline]
    pub fn has_line(&self, way: usize) -> bool {
        self.lined.load(Ordering::Relaxed) & if self.tcp.is_none() { u32::MAX } else { 1 << way } != 0
    }

    /// The rails that the user of either end asked for. None means that the choice is free.
    pub fn routes(&self) -> &[Route] {
        &self.routes
    }

    /// Whether this side dialled.
    pub fn dialled(&self) -> bool {
        self.address.is_some()
    }

    /// Whether a control socket is connected.
    #[inline]
    pub fn is_up(&self) -> bool {
        self.lined.load(Ordering::Relaxed) != 0
    }

    /// Whether either side closed the session for good.
    pub fn is_closed(&self) -> bool {
        lock(&self.state).closed
    }

    /// How often the session has been lost. Work fails if this changes under it.
    #[inline]
    pub fn losses(&self) -> u64 {
        self.losses.load(Ordering::Relaxed)
    }

    /// Why the session was last lost.
    pub fn last_loss(&self) -> Error {
        lock(&self.state).last_loss.clone().unwrap_or_else(|| self.lost("it is not connected"))
    }

    /// The error for this peer, lost for the reason `why`.
    pub fn lost(&self, why: impl std::fmt::Display) -> Error {
        Error::new(ErrorKind::PeerLost, format!("lost {}: {why}", self.label))
    }

    /// What has been done with the peer.
    #[inline]
    pub fn tally(&self) -> &Tally {
        &self.tally
    }

    /// The accounts of unconsumed notifications.
    #[inline]
    pub fn credit(&self) -> &Credit {
        &self.credit
    }

    /// Gives the peer up, with `error` for all work under way.
    pub fn lose(self: &Arc<Self>, error: Error) {
        self.end(None, error, false);
    }

    /// Ends the session for good, with `error` for all work under way and to come.
    pub fn close(self: &Arc<Self>, error: Error) {
        self.send(&Control::Goodbye, None);
        self.end(None, error, true);
    }

    /// The error for memory that the peer has taken back.
    #[cold]
    pub fn stale(&self) -> Error {
        let text = format!("{} has closed the region or revoked the grant; get a new descriptor from it", self.label);
        Error::new(ErrorKind::Stale, text)
    }
}
