//! An engine's listening sockets and sessions.

mod thread;

use crate::{
    Address, Bell, Channel, Exports, Hello, Interface, LinkRequest, Listen, Route, Session,
    dial::{dial_any, failure},
    fork::keep_from_children,
    interface::MAX_INTERFACES,
    message::{Purpose, Token},
    random, spawn,
};
use farside_verbs_core::{Error, ErrorKind, Result, sync::lock};
use rustix::process::{Resource, getrlimit};
use std::{
    fs::File,
    io,
    os::{
        linux::net::SocketAddrExt,
        unix::{
            fs::MetadataExt,
            net::{SocketAddr, UnixListener},
        },
    },
    sync::{Arc, Mutex, OnceLock, Weak},
    thread::JoinHandle,
    time::Instant,
};

/// What the floors above hear from a [`Switchboard`]. The calls come from any thread, and must not block.
pub trait Listener: Send + Sync {
    /// `session` asks for a link, and waits for a [`LinkReply`](crate::LinkReply) on `channel`.
    fn link_requested(&self, session: &Arc<Session>, request: LinkRequest, channel: Channel);

    /// The ways for a session: pairs of indices, of an interface of the dialler and one of the listener. Both ends ask,
    /// and must get the same answer.
    fn choose_ways(&self, dialler: &Hello, listener: &Hello) -> Vec<(usize, usize)>;

    /// Something happened to `session`.
    fn changed(&self, session: &Arc<Session>, change: Change);
}

/// What can happen to a session.
#[derive(Clone, Debug)]
pub enum Change {
    /// It was connected, by either side, for the first time or again.
    Joined,
    /// It was lost or closed.
    Lost(Error),
    /// Work that waited may be able to go on: the peer gave [`Credit`](crate::Credit) back, or closed stray links.
    Unblocked,
}

/// Listens, dials, and runs the thread that authenticates callers and exchanges heartbeats.
pub struct Switchboard {
    shared: Arc<Shared>,
    thread: Mutex<Option<JoinHandle<()>>>,
}

pub(crate) struct Shared {
    pub(crate) hello: Hello,
    address: Address,
    listen: Listen,
    /// Listed when they are first needed.
    interfaces: OnceLock<Vec<Interface>>,
    exports: Arc<Exports>,
    listener: Weak<dyn Listener>,
    bell: Bell,
    /// Control sockets that were dialled, on their way to the thread. `None` once closed.
    adopted: Mutex<Option<Vec<Adopted>>>,
}

type Adopted = (Arc<Session>, Channel);

impl Switchboard {
    /// Starts listening: on a Unix socket, and by TCP at `listen`, or by default on loopback. Without `listen`, one of
    /// the two is enough.
    pub fn new(
        hello: Hello,
        listen: Option<Listen>,
        exports: Arc<Exports>,
        listener: Weak<dyn Listener>,
    ) -> Result<Self> {
        grow_descriptor_table();
        let mut address = Address { engine: hello.engine, sockets: Vec::new(), secret: random()? };
        let unix = SocketAddr::from_abstract_name(address.unix_name()).and_then(|name| UnixListener::bind_addr(&name));
        let mut sockets: Vec<Arc<std::os::fd::OwnedFd>> = Vec::new();
        match listen.unwrap_or_default().bind() {
            Ok((tcp, reachable)) => {
                sockets.push(keep_from_children(tcp.into()));
                address.sockets = reachable;
            }
            Err(error) if listen.is_some() || unix.is_err() => return Err(error),
            Err(error) => tracing::warn!(%error, "listening on a Unix socket only"),
        }
        sockets.extend(unix.ok().map(|unix| keep_from_children(unix.into())));
        let adopted = Mutex::new(Some(Vec::new()));
        let (listen, interfaces) = (listen.unwrap_or_default(), OnceLock::new());
        let shared =
            Arc::new(Shared { hello, address, listen, interfaces, exports, listener, bell: Bell::new()?, adopted });
        let thread = thread::Thread::new(shared.clone(), sockets)?;
        Ok(Self { shared, thread: Mutex::new(Some(spawn("farside-control", || thread.run())?)) })
    }

    /// Our address.
    pub fn address(&self) -> &Address {
        &self.shared.address
    }

    /// The interfaces that it may dial from.
    pub fn interfaces(&self) -> &[Interface] {
        self.shared.interfaces()
    }

    /// Starts a session with the engine at `address`, for those `routes`. It blocks for at most the engine's timeout.
    pub fn connect(&self, address: &Address, routes: &[Route]) -> Result<Arc<Session>> {
        let deadline = Instant::now() + self.shared.hello.timeout;
        let (mut channel, token) = (dial_any(address, deadline)?, random()?);
        let hellos = self.shared.introduce(&mut channel, token, routes, deadline);
        let hellos = hellos.map_err(|cause| failure(&format!("engine {}", address.engine), &cause))?;
        let session = Session::new(&self.shared, token, hellos, &channel, Some(address.clone()));
        self.shared.adopt(&session, channel)?;
        Ok(session)
    }

    /// Stops listening and closes every session.
    pub fn close(&self) {
        let adopted = lock(&self.shared.adopted).take();
        adopted.into_iter().flatten().for_each(|(session, _)| session.close(engine_closed()));
        self.shared.bell.ring();
        // The last handle to an engine can be dropped by the thread itself, inside a call to the listener.
        if let Some(thread) = lock(&self.thread).take()
            && thread.thread().id() != std::thread::current().id()
        {
            let _ = thread.join();
        }
    }
}

impl Drop for Switchboard {
    fn drop(&mut self) {
        self.close();
    }
}

impl Shared {
    pub(crate) fn tell(&self, session: &Arc<Session>, change: Change) {
        if let Some(listener) = self.listener.upgrade() {
            listener.changed(session, change);
        }
    }

    pub(crate) fn pass_on(&self, session: &Arc<Session>, request: LinkRequest, channel: Channel) {
        if let Some(listener) = self.listener.upgrade() {
            listener.link_requested(session, request, channel);
        }
    }

    pub(crate) fn choose_ways(&self, hellos: [&Hello; 2]) -> Vec<(usize, usize)> {
        let listener =
            self.listener.upgrade().filter(|_| hellos.iter().all(|hello| hello.interfaces.len() <= MAX_INTERFACES));
        listener.map(|listener| listener.choose_ways(hellos[0], hellos[1])).unwrap_or_default()
    }

    fn interfaces(&self) -> &[Interface] {
        self.interfaces.get_or_init(|| Interface::usable(self.listen))
    }

    /// Swaps hellos on a socket that we dialled, and returns ours and the peer's.
    pub(crate) fn introduce(
        &self,
        channel: &mut Channel,
        token: Token,
        routes: &[Route],
        deadline: Instant,
    ) -> io::Result<[Hello; 2]> {
        let interfaces = if channel.tcp.is_none() && routes.is_empty() { &[] } else { self.interfaces() };
        let hello = Hello { interfaces: interfaces.into(), routes: routes.into(), ..self.hello.clone() };
        channel.send(&Purpose::Session { token, hello: hello.clone() }, None)?;
        Ok([hello, channel.receive(deadline)?])
    }

    /// Our answer to the hello of a `dialler`.
    fn answer(&self, dialler: &Hello) -> Hello {
        let interfaces = if dialler.interfaces.is_empty() { &[] } else { self.interfaces() };
        let listens = |interface: &&Interface| self.address.sockets.iter().any(|socket| socket.ip() == interface.ip);
        Hello { interfaces: interfaces.iter().filter(listens).cloned().collect(), ..self.hello.clone() }
    }

    /// Makes `channel` the first control socket of a session that we dialled.
    pub(crate) fn adopt(&self, session: &Arc<Session>, channel: Channel) -> Result<()> {
        session.begin(self, channel.socket())?;
        self.watch(session, channel).inspect(|()| session.keep_lines())
    }

    /// Has the thread read a control socket of `session`.
    pub(crate) fn watch(&self, session: &Arc<Session>, channel: Channel) -> Result<()> {
        let taken = lock(&self.adopted).as_mut().map(|adopted| adopted.push((session.clone(), channel)));
        self.bell.ring();
        taken.ok_or_else(engine_closed).inspect_err(|error| session.close(error.clone()))
    }
}

/// Makes room for the descriptors of some hundreds of peers, if that is still free. A failure costs only speed.
///
/// The kernel's table starts with 64 places, and doubles. Once a process has threads, each doubling waits for an RCU
/// grace period, which takes as long as connecting to twenty peers.
fn grow_descriptor_table() {
    if let Ok(tasks) = File::open("/proc/self/task")
        // The folder has two links, and one for each thread.
        && tasks.metadata().is_ok_and(|tasks| tasks.nlink() == 3)
    {
        let places = getrlimit(Resource::Nofile).current.unwrap_or(u64::MAX).min(1024);
        let _ = rustix::io::fcntl_dupfd_cloexec(tasks, places as i32 - 1);
    }
}

/// The error for anything that needs an engine which is closed.
pub fn engine_closed() -> Error {
    Error::new(ErrorKind::Closed, "the engine is closed")
}
