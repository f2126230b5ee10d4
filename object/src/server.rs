//! The server: its settings, its threads and its connections.

mod exchange;
mod limits;
mod mappings;
mod sessions;
mod staging;

pub use limits::Load;

use crate::{
    Credentials, Endpoint, Error, ErrorKind, Result,
    connection::{Answer, Connection},
    data::{Adapter, Roster, verbs_settings},
    headers,
    messages::Protocol,
    store::Store,
};
use exchange::Desk;
use farside::Engine;
use farside_verbs_core::sync::lock;
use farside_wire::{Listen, spawn};
use slab::Slab;
use std::{
    fmt, io,
    net::{Ipv4Addr, Ipv6Addr, Shutdown, SocketAddr, TcpListener, TcpStream},
    path::Path,
    sync::{Arc, Mutex},
    thread::{self, JoinHandle},
    time::Duration,
};

/// How long a connection may take over its first request, and then between requests.
const GREETING: Duration = Duration::from_secs(10);
const KEEP_ALIVE: Duration = Duration::from_secs(60);
const LINGER: Duration = Duration::from_secs(1);
/// How long READY waits for the client's engine to be heard of.
const JOINING: Duration = Duration::from_secs(5);
/// The pause after the machine has withheld a descriptor.
const RESPITE: Duration = Duration::from_millis(50);

/// How a [`Server`] runs. `docs/settings.md` has the defaults.
#[derive(Clone, Debug)]
pub struct ServerSettings {
    /// Where HTTP listens, as for [`farside::Builder::listen`]. By default loopback, on any free port.
    pub listen: Option<String>,
    /// The TCP port of its engine, on the same address. By default any free one.
    pub data_port: u16,
    /// Only these providers. By default `shm`, `tcp`, and `verbs` if an engine would use that.
    pub providers: Option<Vec<String>>,
    /// The most that all users may hold at once.
    pub total: Load,
    /// The most that one user may hold at once.
    pub per_user: Load,
    /// The most HTTP connections. Each has a thread.
    pub connections: usize,
    /// How long a session waits for READY.
    pub expiry: Duration,
    /// How long the data phase may take; off verbs, for each 64 MiB.
    pub timeout: Duration,
    /// Whether FINAL has a checksum, most of which hipObject's client refuses.
    pub checksums: bool,
}

impl Default for ServerSettings {
    fn default() -> Self {
        Self {
            listen: None,
            data_port: 0,
            providers: None,
            total: Load { sessions: 1024, memory: 8 << 30, disk: 4 << 40 },
            per_user: Load { sessions: 256, memory: 4 << 30, disk: 1 << 40 },
            connections: 2048,
            expiry: Duration::from_secs(10),
            timeout: Duration::from_secs(30),
            checksums: false,
        }
    }
}

/// Serves the files under a folder as objects, until it is dropped.
pub struct Server {
    shared: Arc<Shared>,
    address: SocketAddr,
    threads: Vec<JoinHandle<()>>,
}

struct Shared {
    desk: Desk,
    listener: TcpListener,
    /// `None` once the server is closing.
    streams: Mutex<Option<Slab<Arc<TcpStream>>>>,
}

impl Server {
    /// Starts serving `folder`, which is made if it is missing. Each of `users` may read and write all of it.
    pub fn start(folder: impl AsRef<Path>, users: &[Credentials], settings: &ServerSettings) -> Result<Self> {
        if users.is_empty() {
            return Err(ErrorKind::Invalid.because("a server needs a user; `Credentials::generate` makes one"));
        }
        let Listen(at) = settings.listen.as_deref().map(str::parse).transpose()?.unwrap_or_default();
        let failed = |cause| Error::os(format_args!("listen on {at}"), cause);
        let listener = TcpListener::bind(at).map_err(failed)?;
        let address = listener.local_addr().map_err(failed)?;
        let (adapter, roster) = open_providers(settings, SocketAddr::new(at.ip(), settings.data_port))?;
        let users = users.iter().map(Credentials::without_token).collect::<Result<_>>()?;
        let desk = Desk::new(Store::open(folder.as_ref())?, users, adapter, roster, settings);
        let shared = Arc::new(Shared { desk, listener, streams: Mutex::new(Some(Slab::new())) });
        let mut server = Self { shared, address, threads: Vec::new() };
        for (name, job) in [
            ("farside-accept", Shared::accept as fn(&Shared)),
            ("farside-expiry", |shared| shared.desk.reap()),
            ("farside-roster", |shared| shared.desk.follow_clients()),
        ] {
            let shared = server.shared.clone();
            server.threads.push(spawn(name, move || job(&shared))?);
        }
        Ok(server)
    }

    /// Where HTTP listens.
    pub fn address(&self) -> SocketAddr {
        self.address
    }

    /// How a client on this host names it.
    pub fn endpoint(&self) -> Endpoint {
        let ip = match self.address.ip() {
            ip if !ip.is_unspecified() => ip,
            ip if ip.is_ipv4() => Ipv4Addr::LOCALHOST.into(),
            _ => Ipv6Addr::LOCALHOST.into(),
        };
        SocketAddr::new(ip, self.address.port()).to_string().parse().expect("an address and a port are an endpoint")
    }

    /// The protocols that it speaks, each with its providers or device.
    pub fn protocols(&self) -> Vec<String> {
        self.shared.desk.protocols()
    }

    /// What its sessions hold now.
    pub fn load(&self) -> Load {
        self.shared.desk.limits.load()
    }
}

/// Verbs becomes an adapter for `hipobj-rc-v2`, and the other providers an engine. The adapter's error says why there
/// is none.
fn open_providers(settings: &ServerSettings, at: SocketAddr) -> Result<(Result<Adapter>, Option<Roster>)> {
    let lists = settings.providers.clone().unwrap_or_else(|| vec!["shm,tcp".into()]);
    let names = lists.iter().flat_map(|list| list.split(',')).filter(|name| !name.trim().is_empty());
    let (verbs, others): (Vec<&str>, _) = names.partition(|name| verbs_settings(name).is_some());
    let adapter = match verbs[..] {
        [] if settings.providers.is_none() => Adapter::open(None),
        [] => Err(ErrorKind::Unsupported.because("verbs is not among its providers")),
        [name] => Ok(Adapter::open(verbs_settings(name))?),
        _ => return Err(ErrorKind::Invalid.because("a server uses one verbs port, so name only one")),
    };
    let open = || Engine::builder().providers(&others).listen(at.to_string()).open();
    let engine = (adapter.is_err() || !others.is_empty()).then(open).transpose()?;
    Ok((adapter, engine.map(|engine| Roster::of_server(engine, settings.timeout.min(JOINING)))))
}

impl Shared {
    /// Returns once the server is closing and every connection has ended.
    fn accept(&self) {
        thread::scope(|scope| {
            loop {
                let accepted = self.listener.accept().map(|(stream, _)| Arc::new(stream));
                let mut guard = lock(&self.streams);
                let Some(streams) = guard.as_mut() else { return };
                let Ok(stream) = accepted.inspect_err(|error| tracing::warn!(%error, "cannot accept")) else {
                    drop(guard);
                    thread::sleep(RESPITE);
                    continue;
                };
                let (slot, served) = (streams.vacant_key(), stream.clone());
                let serve = move || {
                    if let Err(error) = Connection::new(served).and_then(|connection| self.serve(connection)) {
                        tracing::debug!(%error, "a connection ended");
                    }
                    lock(&self.streams).as_mut().map(|streams| streams.remove(slot));
                };
                let thread = thread::Builder::new().name("farside-object".into());
                if streams.len() < self.desk.settings.connections && thread.spawn_scoped(scope, serve).is_ok() {
                    streams.insert(stream);
                } else {
                    let mut refusal =
                        Answer::failure(&ErrorKind::Overloaded.because("the server is out of connections"));
                    // As with every failure of ours, this tells a client that nothing is being written.
                    refusal.headers.set(headers::PROTOCOL, Protocol::Farside.name());
                    // It is turned away whether or not it hears why.
                    let _ = Connection::new(stream).and_then(|connection| connection.end_with(refusal, Duration::ZERO));
                }
            }
        });
    }

    fn serve(&self, mut connection: Connection) -> io::Result<()> {
        let mut patience = GREETING;
        loop {
            let request = match connection.next_request(patience) {
                Err(cause) if cause.kind() == io::ErrorKind::InvalidData => {
                    let error = ErrorKind::Invalid.because(format!("cannot read the request: {cause}"));
                    return connection.end_with(Answer::failure(&error), LINGER);
                }
                request => request?.ok_or(io::ErrorKind::TimedOut)?,
            };
            let (answer, is_user) = self.desk.answer(&request, &connection);
            if !(is_user && connection.reusable) {
                return connection.end_with(answer, LINGER);
            }
            connection.send_answer(answer)?;
            patience = KEEP_ALIVE;
        }
    }
}

/// Fails the transfers under way, and waits for the PUTs that are being stored.
impl Drop for Server {
    fn drop(&mut self) {
        let Shared { desk, listener, streams } = &*self.shared;
        let streams = lock(streams).take().unwrap_or_default();
        // Both end the waits on those sockets, and fail only on one that is dead already. Answers still go out.
        let _ = rustix::net::shutdown(listener, rustix::net::Shutdown::Read);
        streams.iter().for_each(|(_, stream)| drop(stream.shutdown(Shutdown::Read)));
        desk.close();
        self.threads.drain(..).for_each(|thread| drop(thread.join()));
    }
}

impl fmt::Debug for Server {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Server").field("address", &self.address).finish_non_exhaustive()
    }
}
