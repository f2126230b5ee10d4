//! An engine's listening sockets and sessions.

mod thread;

use crate::{
    Address, Bell, Channel, Exports, Hello, LinkRequest, Listen, Session,
    dial::{dial_any, failure},
    fork::keep_from_children,
    message::{Purpose, Token},
    random, spawn,
};
use farside_verbs_core::{Error, ErrorKind, Result, sync::lock};
use std::{
    io,
    os::{
        linux::net::SocketAddrExt,
        unix::net::{SocketAddr, UnixListener},
    },
    sync::{Arc, Mutex, Weak},
    thread::JoinHandle,
    time::Instant,
};

/// What the floors above hear from a [`Switchboard`]. The calls come from any thread, and must not block.
pub trait Listener: Send + Sync {
    /// `session` asks for a link, and waits for a [`LinkReply`](crate::LinkReply) on `channel`.
    fn link_requested(&self, session: &Arc<Session>, request: LinkRequest, channel: Channel);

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
    exports: Arc<Exports>,
    listener: Weak<dyn Listener>,
    bell: Bell,
    /// Sessions that were dialled, on their way to the thread. `None` once closed.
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
        let shared = Arc::new(Shared { hello, address, exports, listener, bell: Bell::new()?, adopted });
        let thread = thread::Thread::new(shared.clone(), sockets)?;
        Ok(Self { shared, thread: Mutex::new(Some(spawn("farside-control", || thread.run())?)) })
    }

    /// Our address.
    pub fn address(&self) -> &Address {
        &self.shared.address
    }

    /// Starts a session with the engine at `address`. It blocks for at most the engine's timeout.
    pub fn connect(&self, address: &Address) -> Result<Arc<Session>> {
        let deadline = Instant::now() + self.shared.hello.timeout;
        let (mut channel, token) = (dial_any(address, deadline)?, random()?);
        let hello = self.shared.introduce(&mut channel, token, deadline);
        let hello = hello.map_err(|cause| failure(&format!("engine {}", address.engine), &cause))?;
        let session = Session::new(&self.shared, token, hello, channel.tcp, Some(address.clone()));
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

    fn pass_on(&self, session: &Arc<Session>, request: LinkRequest, channel: Channel) {
        if let Some(listener) = self.listener.upgrade() {
            listener.link_requested(session, request, channel);
        }
    }

    /// Swaps hellos on a socket that we dialled.
    pub(crate) fn introduce(&self, channel: &mut Channel, token: Token, deadline: Instant) -> io::Result<Hello> {
        channel.send(&Purpose::Session { token, hello: self.hello.clone() }, None)?;
        channel.receive(deadline)
    }

    /// Makes `channel` the control socket of a session that we dialled.
    pub(crate) fn adopt(&self, session: &Arc<Session>, channel: Channel) -> Result<()> {
        session.begin(self, channel.socket())?;
        let taken = lock(&self.adopted).as_mut().map(|adopted| adopted.push((session.clone(), channel)));
        self.bell.ring();
        taken.ok_or_else(engine_closed).inspect_err(|error| session.close(error.clone()))
    }
}

/// The error for anything that needs an engine which is closed.
pub fn engine_closed() -> Error {
    Error::new(ErrorKind::Closed, "the engine is closed")
}
