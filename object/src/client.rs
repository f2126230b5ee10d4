//! The client: objects into and out of regions.

pub(crate) mod control;
mod exchange;

use crate::{
    Credentials, Endpoint, Error, ErrorKind, Result, Service,
    data::{Adapter, Check, Roster, verbs_settings},
    headers::{self, Headers},
    key::Key,
    mapped::{Mapped, Stamp},
    messages::{Op, Protocol},
};
use control::Control;
use exchange::{Exchange, Outcome};
use farside::{Engine, Memory, Region};
use farside_wire::Birth;
use std::{
    fmt,
    fs::File,
    ops::Range,
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering::Relaxed},
    },
    thread,
    time::{Duration, Instant},
};

/// How often a transfer starts anew because the receiver was busy or the session had expired.
const RETRIES: usize = 3;
/// How often a GET starts anew because the object was replaced under it.
const REREADS: usize = 8;
/// The most bytes in one GET of `hipobj-rc-v2`, which is within the gateway's staging for one user.
const PIECE: u64 = 256 << 20;

/// How a [`Client`] works.
#[derive(Clone, Debug)]
pub struct ClientSettings {
    /// How long to wait for an answer or for room at the server; and for the data, off verbs for each 64 MiB.
    pub timeout: Duration,
    /// The service that requests are signed for.
    pub service: Service,
    /// When a server on this host may write straight into a region from [`Engine::alloc`].
    pub direct: Direct,
}

impl Default for ClientSettings {
    fn default() -> Self {
        Self { timeout: Duration::from_secs(30), service: Service::default(), direct: Direct::default() }
    }
}

/// When a GET of 2 MiB or more lets a server on this host map the region, which is the fastest path.
///
/// The server then has the key to the whole region. If it freezes in such a GET, the region is closed, since nothing
/// else can stop it from writing later. Every other GET lends only its range, and takes that back.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Direct {
    /// Never.
    Never,
    /// When the GET fills the region, so that the region holds nothing else.
    #[default]
    WholeRegions,
    /// Also for a part of a region.
    Always,
}

/// What is known of an object.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Info {
    /// Its length in bytes; after a GET, the bytes that were got.
    pub size: u64,
    /// Text that changes whenever the object does, if the server gives any.
    pub etag: Option<String>,
}

impl Info {
    /// Whether both are of one version of an object, as far as their tags tell.
    pub fn is_same_version(&self, other: &Self) -> bool {
        is_same(&self.etag, &other.etag)
    }
}

/// Gets objects into the regions of one engine, and puts them from there. Keys are written `bucket/key`.
///
/// It may be cloned and shared between threads, and keeps its connections. The engine's notifications stay its user's.
/// Once a call has returned, nothing writes to the region; after a failed GET its range may hold any part of the object.
#[derive(Clone)]
pub struct Client {
    shared: Arc<Shared>,
    stop: Option<Arc<dyn Fn() -> bool + Send + Sync>>,
}

struct Shared {
    birth: Birth,
    settings: ClientSettings,
    control: Control,
    roster: Arc<Roster>,
    adapter: Option<Adapter>,
    /// Best first.
    protocols: Vec<Protocol>,
    /// The place of the one that the server took last. Relaxed: it is only a hint.
    accepted: AtomicUsize,
}

impl Client {
    /// A client with the default settings. It connects when it is first used.
    pub fn new(engine: &Engine, server: &Endpoint, credentials: Credentials) -> Result<Self> {
        Self::with_settings(engine, server, credentials, ClientSettings::default())
    }

    /// If the engine has verbs, the client speaks `hipobj-rc-v2` on that, and with any other provider it speaks
    /// `farside-object-v1`. With both, it prefers verbs unless `shm` reaches the server, and takes what that offers.
    pub fn with_settings(
        engine: &Engine,
        server: &Endpoint,
        credentials: Credentials,
        settings: ClientSettings,
    ) -> Result<Self> {
        if settings.timeout.is_zero() {
            return Err(ErrorKind::Invalid.because("the timeout must be more than 0"));
        }
        let control = Control::new(server, credentials, settings.service);
        let providers = engine.providers();
        let adapter = providers.iter().find_map(|name| verbs_settings(name)).map(|it| Adapter::open(Some(it)));
        let protocol =
            |name: &String| if verbs_settings(name).is_some() { Protocol::Hipobj } else { Protocol::Farside };
        let reaches = |name: &&String| !name.eq_ignore_ascii_case("shm") || control.is_on_loopback();
        let mut protocols = Vec::new();
        for protocol in providers.iter().filter(reaches).chain(providers).map(protocol) {
            protocols.extend((!protocols.contains(&protocol)).then_some(protocol));
        }
        if protocols.is_empty() {
            protocols.push(Protocol::Farside);
        }
        let (adapter, roster) = (adapter.transpose()?, Arc::new(Roster::of_client(engine.clone())));
        let (birth, accepted) = (Birth::now(), AtomicUsize::new(0));
        let shared = Shared { birth, settings, control, roster, adapter, protocols, accepted };
        Ok(Self { shared: Arc::new(shared), stop: None })
    }

    /// The same client, whose calls ask `stop` every 20 ms while they wait, and are cancelled when it says so.
    /// Only a name's look-up and the engine's first [connection](Engine::connect) cannot be stopped.
    pub fn until(&self, stop: impl Fn() -> bool + Send + Sync + 'static) -> Self {
        Self { shared: self.shared.clone(), stop: Some(Arc::new(stop)) }
    }

    /// The object's size and tag.
    pub fn stat(&self, key: &str) -> Result<Info> {
        let key = self.key(key)?;
        let answer = self.plain("HEAD", &key)?;
        let size = answer.decimal(headers::CONTENT_LENGTH).map_err(exchange::garbled)?;
        Ok(Info { size, etag: etag(&answer, "etag") })
    }

    /// Gets a whole object into the start of `region`.
    pub fn get(&self, key: &str, region: &Region) -> Result<Info> {
        self.get_rest(key, 0, region, 0)
    }

    /// Gets an object from `offset` to its end into `region`, from offset `at` of that.
    pub fn get_rest(&self, key: &str, offset: u64, region: &Region, at: usize) -> Result<Info> {
        check_range(region, &(at..at), Op::Get)?;
        let (name, room) = (self.key(key)?, region.len() - at);
        rereading(|| {
            let object = self.stat(key)?;
            let size = rest(&name, &object, offset)?;
            if size > room as u64 {
                let text = format!("{name} has {size} bytes to get, but the region has room for {room}");
                return Err(ErrorKind::TooLarge.because(text));
            }
            // Any version of that size will do.
            let fits = |got: &Outcome| got.object_size.map_or(is_same(&got.etag, &object.etag), |it| it == object.size);
            match self.read(&name, offset, region, at..at + size as usize) {
                Ok(None) => Ok(Info { size, ..object }),
                Ok(Some(got)) if fits(&got) => Ok(Info { size, etag: got.etag.or(object.etag) }),
                Err(error) if error.kind() != ErrorKind::Range => Err(error),
                _ => Err(replaced()),
            }
        })
    }

    /// Fills `range` of `region` from `offset` in an object. It takes one request fewer than [`Client::get`].
    pub fn get_range(&self, key: &str, offset: u64, region: &Region, range: Range<usize>) -> Result<Info> {
        check_range(region, &range, Op::Get)?;
        let (name, size) = (self.key(key)?, range.len() as u64);
        if let Some(got) = rereading(|| self.read(&name, offset, region, range.clone()))? {
            return Ok(Info { size, etag: got.etag });
        }
        let object = self.stat(key)?;
        rest(&name, &object, offset).map(|_| Info { size, ..object })
    }

    /// Stores all of `region` as an object. It returns once that is durable.
    pub fn put(&self, key: &str, region: &Region) -> Result<Info> {
        self.put_range(key, region, 0..region.len())
    }

    /// Stores `range` of `region` as a whole object.
    pub fn put_range(&self, key: &str, region: &Region, range: Range<usize>) -> Result<Info> {
        check_range(region, &range, Op::Put)?;
        self.write(&self.key(key)?, region, range, None)
    }

    /// Stores a regular file as an object, straight from its pages.
    pub fn put_file(&self, key: &str, file: &File) -> Result<Info> {
        let (key, stamp, engine) = (self.key(key)?, Stamp::of(file)?, self.shared.roster.engine());
        if !file.metadata().is_ok_and(|metadata| metadata.is_file()) {
            return Err(ErrorKind::Invalid.because("only a regular file can be mapped; read it into a region"));
        }
        let mapped = (stamp.size > 0).then(|| Mapped::new(file, 0, stamp.size as usize, false)).transpose()?;
        let put = |memory, check: Option<&Check>| {
            let region = engine.register(memory)?;
            self.write(&key, &region, 0..region.len(), check)
        };
        let Some(mapped) = mapped else { return put(Memory::from(Vec::new()), None) };
        let (memory, own) = (mapped.memory(), file.try_clone().map_err(|cause| Error::os("keep a file", cause))?);
        let unchanged: Check = Arc::new(move || stamp.check(&own, Some(&mapped)));
        match put(memory, Some(&unchanged)) {
            // A device cannot pin every mapped file.
            Err(error) if (error.kind(), error.status()) == (ErrorKind::Unsupported, None) && self.has_device() => {
                put(stamp.read(file, 0, stamp.size as usize)?, None)
            }
            stored => {
                let advice = |why: &str| format!("{why}, so the object may be wrong or old; put it again");
                unchanged().map_err(|error| error.reworded(advice)).and(stored)
            }
        }
    }

    fn has_device(&self) -> bool {
        let is_software = |name: &String| ["shm", "tcp"].iter().any(|other| name.eq_ignore_ascii_case(other));
        !self.shared.roster.engine().providers().iter().all(is_software)
    }

    fn key(&self, key: &str) -> Result<Key> {
        self.shared.birth.check()?;
        Key::new(key.strip_prefix("s3://").unwrap_or(key))
    }

    fn check_stop(&self) -> Result<()> {
        let stops = self.stop.as_ref().is_some_and(|stop| stop());
        if stops { Err(ErrorKind::Cancelled.because("the call was cancelled")) } else { Ok(()) }
    }

    /// A request of plain S3. The exchange has no way to ask for a size, or to move nothing.
    fn plain(&self, method: &str, key: &Key) -> Result<Headers> {
        let (Shared { control, settings, .. }, watch) = (&*self.shared, || self.check_stop());
        let ask = || control.ask(method, &key.encode(), Headers::default(), settings.timeout, &watch);
        self.patiently(|| ask()?.success().cloned())
    }

    /// `None` if the range is empty.
    fn read(&self, key: &Key, offset: u64, region: &Region, range: Range<usize>) -> Result<Option<Outcome>> {
        let (mut at, mut last) = (range.start, None::<Outcome>);
        while at < range.end {
            let offset = offset.saturating_add((at - range.start) as u64);
            let got = self.transfer(|protocol| {
                let adapter = self.shared.adapter.as_ref().filter(|_| protocol == Protocol::Hipobj);
                let len = adapter.map_or(usize::MAX, |adapter| adapter.max_size().min(PIECE) as usize);
                let (range, watch) = (at..at + len.min(range.end - at), &|| self.check_stop());
                Exchange { shared: &self.shared, protocol, op: Op::Get, key, offset, region, range, check: None, watch }
                    .run()
            })?;
            if last.is_some_and(|last| !is_same(&last.etag, &got.etag)) {
                return Err(replaced());
            }
            (at, last) = (at + got.size, Some(got));
        }
        Ok(last)
    }

    fn write(&self, key: &Key, region: &Region, range: Range<usize>, check: Option<&Check>) -> Result<Info> {
        let (shared, size, watch) = (&*self.shared, range.len() as u64, &|| {
            self.check_stop().and_then(|()| check.map_or(Ok(()), |check| check()))
        });
        let put = |protocol| {
            Exchange { shared, protocol, op: Op::Put, key, offset: 0, region, range: range.clone(), check, watch }.run()
        };
        Ok(Info {
            size,
            etag: if size == 0 { etag(&self.plain("PUT", key)?, "etag") } else { self.transfer(put)?.etag },
        })
    }

    /// Tries each protocol that the server may have.
    fn transfer(&self, exchange: impl Fn(Protocol) -> Result<Outcome>) -> Result<Outcome> {
        let Shared { protocols, accepted, .. } = &*self.shared;
        let first = accepted.load(Relaxed);
        let mut refusal = None;
        for place in (first..protocols.len()).chain(0..first) {
            match self.patiently(|| exchange(protocols[place])) {
                Err(error) if error.status() == Some(501) && error.kind() == ErrorKind::Unsupported => {
                    accepted.store((place + 1) % protocols.len(), Relaxed);
                    refusal = Some(error);
                }
                // Only a PUT, which cannot be cut up. The other protocol may take it.
                Err(error) if error.status().is_none() && error.kind() == ErrorKind::TooLarge => refusal = Some(error),
                outcome => return outcome,
            }
        }
        Err(refusal.expect("there is a protocol"))
    }

    /// Waits for a server that is out of capacity, and starts anew when it says so.
    fn patiently<T>(&self, attempt: impl Fn() -> Result<T>) -> Result<T> {
        let (start, mut pause, mut retries) = (Instant::now(), Duration::from_micros(200), 0);
        loop {
            let outcome = attempt();
            match outcome.as_ref().map_err(Error::kind) {
                Err(ErrorKind::Overloaded) if start.elapsed() < self.shared.settings.timeout => thread::sleep(pause),
                Err(ErrorKind::Busy | ErrorKind::Expired) if retries < RETRIES => retries += 1,
                _ => return outcome,
            }
            pause = (2 * pause).min(crate::data::SLICE);
            self.check_stop()?;
        }
    }
}

impl Drop for Shared {
    fn drop(&mut self) {
        if !self.birth.is_inherited() {
            self.roster.hang_up();
        }
    }
}

impl fmt::Debug for Client {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Client").field("server", self.shared.control.endpoint()).finish_non_exhaustive()
    }
}

fn check_range(region: &Region, range: &Range<usize>, op: Op) -> Result<()> {
    let memory = region.view()?;
    if range.start > range.end {
        return Err(ErrorKind::Invalid.because(format!("the range {range:?} ends before it starts")));
    }
    if op == Op::Get && !memory.is_writable() {
        return Err(ErrorKind::Invalid.because("cannot get an object into read-only memory"));
    }
    Ok(memory.check_range("an object", range.start, range.len())?)
}

/// The bytes of `object` from `offset` on.
fn rest(key: &Key, object: &Info, offset: u64) -> Result<u64> {
    let past = || ErrorKind::Range.because(format!("offset {offset} is past the {} bytes of {key}", object.size));
    object.size.checked_sub(offset).ok_or_else(past)
}

fn etag(answer: &Headers, name: &str) -> Option<String> {
    answer.text(name).ok().map(|etag| etag.trim_matches('"').into())
}

/// Whether two tags are of one object, as far as they tell.
fn is_same(one: &Option<String>, other: &Option<String>) -> bool {
    one.as_ref().zip(other.as_ref()).is_none_or(|(one, other)| one == other)
}

fn replaced() -> Error {
    ErrorKind::Changed.because("the object was replaced again and again while it was being read")
}

fn rereading<T>(read: impl Fn() -> Result<T>) -> Result<T> {
    let was_replaced = |error: &Error| error.kind() == ErrorKind::Changed && error.status().is_none();
    (0..REREADS).map(|_| read()).find(|outcome| !outcome.as_ref().is_err_and(was_replaced)).unwrap_or_else(read)
}
