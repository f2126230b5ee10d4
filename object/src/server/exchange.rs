//! The server's answer to each request.

use super::{
    Load, ServerSettings,
    limits::Limits,
    mappings::Mappings,
    sessions::{Sessions, Work},
    staging::Staging,
};
use crate::{
    Credentials, Error,
    ErrorKind::{Invalid, Overloaded, Resource, Unsupported, Wire},
    Result, checksum,
    connection::{Answer, Connection, Request},
    data::{Adapter, EngineLink, Exposure, Link, Phase, Role, Roster, lend},
    headers::{self, Headers},
    key::Key,
    messages::{self, Contact, Landing, Op, Prepare, Protocol},
    signature,
    store::Store,
};
use std::{sync::Arc, time::SystemTime};

/// All that it takes to answer requests.
pub struct Desk {
    pub settings: ServerSettings,
    sessions: Sessions,
    pub limits: Arc<Limits>,
    store: Store,
    mappings: Mappings,
    users: Vec<Credentials>,
    /// Or why there is none.
    adapter: Result<Adapter>,
    roster: Option<Arc<Roster>>,
}

impl Desk {
    pub fn new(
        store: Store,
        users: Vec<Credentials>,
        adapter: Result<Adapter>,
        roster: Option<Roster>,
        settings: &ServerSettings,
    ) -> Self {
        let (sessions, limits) =
            (Sessions::new(settings.expiry), Limits::new(settings.total, settings.per_user, users.len()));
        let (settings, mappings, roster) = (settings.clone(), Mappings::default(), roster.map(Arc::new));
        Self { settings, sessions, limits, store, mappings, users, adapter, roster }
    }

    pub fn protocols(&self) -> Vec<String> {
        let ours = self.roster.iter().map(|roster| (Protocol::Farside, roster.engine().providers().join(", ")));
        let theirs = self.adapter.iter().map(|adapter| (Protocol::Hipobj, adapter.name().into()));
        ours.chain(theirs).map(|(protocol, on)| format!("{} on {on}", protocol.name())).collect()
    }

    /// Frees the sessions and mappings that expire, until [`Desk::close`].
    pub fn reap(&self) {
        self.sessions.reap(|| self.mappings.expire(self.settings.expiry));
    }

    /// Frees the sessions of each client that dies, until [`Desk::close`].
    pub fn follow_clients(&self) {
        self.roster.iter().for_each(|roster| roster.keep(|client| self.sessions.abandon(client)));
    }

    pub fn close(&self) {
        self.sessions.close();
        if let Some(Err(error)) = self.roster.as_ref().map(|roster| roster.engine().close()) {
            tracing::error!(%error, "cannot close the server's engine");
        }
    }

    /// The answer, and whether the request was a user's.
    pub fn answer(&self, request: &Request, from: &Connection) -> (Answer, bool) {
        let user = signature::verify(request, &self.users, SystemTime::now());
        let is_user = user.is_ok();
        let answer = user.and_then(|user| self.route(user, request, from)).unwrap_or_else(|error| {
            tracing::debug!(%error, "refused a request");
            let mut answer = Answer::failure(&error);
            // This tells a client that the failure is not a proxy's, so that our write has stopped.
            if matches!(Protocol::read(&request.headers), Ok(Protocol::Farside)) {
                answer.headers.set(headers::PROTOCOL, Protocol::Farside.name());
            }
            answer
        });
        (answer, is_user)
    }

    fn route(&self, user: usize, request: &Request, from: &Connection) -> Result<Answer> {
        let Request { method, path, headers } = request;
        let plain = "this server moves data only by RDMA; use `farside object` or another client of that";
        let answer = match (&**method, &**path) {
            ("POST", _) if request.has_body() => return Err(Invalid.because("a control request has no body")),
            ("POST", messages::PREPARE) => self.prepare(user, Protocol::read(headers)?, headers, from)?,
            ("POST", messages::READY) => {
                self.ready(user, Protocol::read(headers)?, messages::read_session(headers)?, headers, from)?
            }
            ("POST", messages::CANCEL) => {
                self.sessions.cancel(Protocol::read(headers).and(messages::read_session(headers))?, user);
                return Ok(Answer::new(204, Headers::default()));
            }
            ("HEAD", _) => self.head(&Key::decode(path)?)?,
            ("PUT", _) if !request.has_body() && !headers.iter().any(|(name, _)| asks_for_more(name)) => {
                self.put_empty(user, &Key::decode(path)?)?
            }
            _ => return Err(Unsupported.because(plain)),
        };
        Ok(Answer::new(200, answer))
    }

    fn head(&self, key: &Key) -> Result<Headers> {
        let ((_, stamp), mut answer) = (self.store.read(key)?, Headers::default());
        answer.set(headers::CONTENT_LENGTH, stamp.size);
        answer.set("etag", stamp.etag());
        Ok(answer)
    }

    fn put_empty(&self, user: usize, key: &Key) -> Result<Headers> {
        let (_lease, mut answer) =
            (self.limits.lease(user, Load { sessions: 1, ..Load::default() })?, Headers::default());
        answer.set("etag", self.store.commit(&mut self.store.draft(key, 0)?, key, || Ok(()))?.etag());
        self.mappings.forget(key);
        Ok(answer)
    }

    /// A GET that names its landing here needs no READY, if the client's engine is connected already.
    fn prepare(&self, user: usize, protocol: Protocol, request: &Headers, from: &Connection) -> Result<Headers> {
        let (contact, prepare) = (Contact::read(request, protocol, false)?, Prepare::read(request, protocol)?);
        let (role, range) = (role(&prepare), 0..prepare.size as usize);
        let stage =
            |pins| Staging::new((&self.store, &self.mappings), &prepare, pins, |load| self.limits.lease(user, load));
        let (link, (staging, _lease)): (Result<Box<dyn Link>>, _) = match (protocol, &self.adapter, &self.roster) {
            (Protocol::Hipobj, Ok(adapter), _) => {
                let mut staged = messages::check_size(prepare.size, adapter.max_size()).and_then(|()| stage(true))?;
                (staged.0.link(&prepare, |memory| adapter.link(memory, range.clone(), role)), staged)
            }
            (Protocol::Farside, _, Some(roster)) => {
                let is_device = |provider: &String| provider.trim().to_ascii_lowercase().starts_with("ofi");
                let mut staged = stage(roster.engine().providers().iter().any(is_device))?;
                let exposure = if role == Role::Target { Exposure::Range } else { Exposure::None };
                let link = |memory: &Arc<farside::Memory>| {
                    let region = roster.engine().register(lend(memory.clone()))?;
                    Ok(Box::new(EngineLink::new(roster, region, range.clone(), exposure)?) as _)
                };
                (staged.0.link(&prepare, link), staged)
            }
            (Protocol::Hipobj, Err(why), _) => {
                return Err(Unsupported.because(format!("the server has no RDMA device: {why}")));
            }
            (Protocol::Farside, _, None) => return Err(Unsupported.because("the server's only provider is verbs")),
        };
        // The locked memory or the queue pairs that it lacks may come free.
        let is_crowded = |error: &Error| error.kind() == Resource && self.limits.load().sessions > 1;
        let mut link = link.map_err(|it| if is_crowded(&it) { Overloaded.because(it.to_string()) } else { it })?;
        if role == Role::Target {
            link.expect(&contact)?;
        }
        let is_known = || self.roster.as_ref().is_some_and(|roster| roster.knows(&contact));
        let is_eager = role == Role::Writer && Landing::read(request, protocol, true).is_ok() && is_known();
        let mut answer = protocol.headers();
        link.contact().write(&mut answer, true);
        link.landing().write(&mut answer);
        let session = self.sessions.open(user, Work { link, staging, _lease, protocol, prepare, contact })?;
        if is_eager {
            return self.ready(user, protocol, session, request, from);
        }
        messages::write_session(&mut answer, session);
        Ok(answer)
    }

    /// The session is gone before the answer is sent, whatever that is.
    fn ready(
        &self,
        user: usize,
        protocol: Protocol,
        session: u128,
        request: &Headers,
        from: &Connection,
    ) -> Result<Headers> {
        let cookie = messages::read_cookie(request)?;
        let (running, mut work, landing) = self.sessions.begin((session, user, cookie), |work| {
            if work.protocol != protocol {
                return Err(Invalid.because("the protocol is not the one that PREPARE had"));
            }
            Landing::read(request, protocol, work.prepare.op == Op::Get)
        })?;
        let Work { link, staging, prepare, contact, .. } = &mut work;
        let (size, allowance) = (prepare.size, protocol.allowance(self.settings.timeout, prepare.size));
        link.connect(contact, landing)?;
        // Another program's client may close its half of the connection, and still wait.
        let permit = || match protocol == Protocol::Farside && from.is_closed() {
            true => Err(Wire.because("the client closed its connection")),
            false => running.permit(),
        };
        let watch = || permit().map(drop).and_then(|()| staging.check());
        let phase = Phase { role: role(prepare), cookie, size, allowance, slice: staging.slice() };
        let moved = phase.run(&mut **link, &mut || watch().map(|()| staging.write_behind()));
        // From here on the client cannot change what is summed and stored.
        link.stop()?;
        // What the watch objects to is also the cause of any failure on the wire.
        watch().and(moved)?;

        let mut answer = protocol.headers();
        if self.settings.checksums {
            answer.set(headers::CHECKSUM, checksum::of(&staging.memory, 0..size as usize)?);
        }
        let stamp = staging.finish(&self.store, prepare, permit)?;
        if prepare.op == Op::Put {
            self.mappings.forget(&prepare.key);
        }
        messages::write_cookie(&mut answer, cookie);
        answer.set(headers::TRANSFERRED, size);
        answer.set(headers::ETAG, stamp.etag());
        if protocol == Protocol::Farside {
            answer.set(headers::OBJECT_SIZE, stamp.size);
        }
        Ok(answer)
    }
}

fn role(prepare: &Prepare) -> Role {
    if prepare.op == Op::Get { Role::Writer } else { Role::Target }
}

/// Whether a PUT with no body and this header is something else than an empty object: a copy, a conditional PUT, or a
/// transfer of the first version of hipObject's protocol. Taking it for one would destroy the object.
fn asks_for_more(header: &str) -> bool {
    ["x-amz-copy-source", "x-amz-rdma-", "if-"].iter().any(|prefix| header.starts_with(prefix))
}
