//! The client's side of one transfer: PREPARE, READY, the data, FINAL.

use super::{Direct, Shared, control::Pending, etag};
use crate::{
    Error,
    ErrorKind::{self, Mismatch},
    Result, checksum,
    connection::Answer,
    data::{Check, EngineLink, Exposure, Link, Phase, Role, SLICE, lend},
    headers::{self, Headers},
    key::Key,
    messages::{self, Contact, Landing, Op, Prepare, Protocol},
};
use farside::{MemoryKind, Region};
use std::{
    ops::Range,
    sync::Arc,
    thread,
    time::{Duration, Instant},
};

/// How long to wait for what should be there already: the data after a FINAL, or the FINAL after a failure.
const GRACE: Duration = Duration::from_secs(2);
/// Less than this comes sooner through a grant, which needs no mapping and no READY.
const MIN_DIRECT: usize = 2 << 20;
/// Beside more than this, READY takes no time to speak of.
const MAX_EAGER: usize = 16 << 20;
/// How long the data of an eager GET is waited for before the first look at the answer, which may be a refusal.
const FIRST_LOOK: Duration = Duration::from_micros(400);

pub struct Exchange<'a> {
    pub shared: &'a Shared,
    pub protocol: Protocol,
    pub op: Op,
    pub key: &'a Key,
    /// In the object.
    pub offset: u64,
    pub region: &'a Region,
    /// Of the region; not empty.
    pub range: Range<usize>,
    /// What a PUT's bytes must pass before the server may store them. On verbs nothing can hold it back.
    pub check: Option<&'a Check>,
    pub watch: &'a dyn Fn() -> Result<()>,
}

/// What FINAL said.
pub struct Outcome {
    pub size: usize,
    pub etag: Option<String>,
    pub object_size: Option<u64>,
}

impl Exchange<'_> {
    pub fn run(&self) -> Result<Outcome> {
        let Self { shared: Shared { control, settings, .. }, protocol, op, offset, .. } = *self;
        // The gateway refuses a cookie of 0.
        let (cookie, size) = (u32::from_ne_bytes(farside_wire::random()?).max(1), self.range.len() as u64);
        let (mut link, mut request) = (self.link(Exposure::Range)?, protocol.headers());
        link.contact().write(&mut request, false);
        Prepare { op, key: self.key.clone(), offset, size, cookie }.write(&mut request);
        let is_eager = self.may_be_eager()?;
        if is_eager {
            link.landing().write(&mut request);
        }
        let allowance = protocol.allowance(settings.timeout, size);
        let phase = Phase { role: self.role(), cookie, size, allowance, slice: SLICE };
        // Only other servers read the object before they answer.
        let patience = if protocol == Protocol::Hipobj && op == Op::Get { self.patience() } else { settings.timeout };
        let mut prepare = control.send("POST", messages::PREPARE, request, patience, self.watch)?;
        if is_eager && self.is_served(&mut *link, &mut prepare).or_else(|error| link.stop().and(Err(error)))? {
            self.transfer(phase, &mut *link, &mut prepare)?;
            let answer = prepare.wait(patience, self.watch);
            link.stop()?;
            return self.conclude(answer?.success()?, cookie);
        }
        let prepared = prepare.wait(patience, self.watch)?;
        let session = messages::read_session(prepared.success()?).map_err(garbled)?;

        let start = || {
            let is_direct = self.connect(&mut link, &prepared.headers)?;
            let mut request = protocol.headers();
            messages::write_session(&mut request, session);
            messages::write_cookie(&mut request, cookie);
            link.landing().write(&mut request);
            Ok((is_direct, control.send("POST", messages::READY, request, settings.timeout, self.watch)?))
        };
        let (is_direct, mut ready) = { start }().inspect_err(|_: &Error| self.cancel(session))?;

        if let Err(error) = self.transfer(phase, &mut *link, &mut ready) {
            let mut outcome = self.explain(error, &mut ready);
            // Even after an answer: the gateway keeps a session whose receiver was busy.
            if outcome.is_err() {
                self.cancel(session);
            }
            if is_direct && !has_stopped(&*link, &mut ready) {
                self.region.close()?;
                let closed = "; the region is now closed, because the server might still write to it";
                outcome = outcome.map_err(|error| ErrorKind::Closed.because(format!("{error}{closed}")));
            }
            outcome?;
        }
        // A queue pair stays until FINAL, because its acknowledgement may have to be sent again.
        let answer = ready.wait(self.patience(), &|| (self.watch)().and_then(|()| link.check()));
        link.stop()?;
        // Otherwise a PUT that is still being stored could replace the caller's next one.
        self.conclude(answer.inspect_err(|_| self.cancel(session))?.success()?, cookie)
    }

    fn role(&self) -> Role {
        if self.op == Op::Get { Role::Target } else { Role::Writer }
    }

    /// How long the server may take to read or store the bytes.
    fn patience(&self) -> Duration {
        messages::scaled(self.shared.settings.timeout, self.range.len() as u64)
    }

    /// With that exposure, if it is a target.
    fn link(&self, exposure: Exposure) -> Result<Box<dyn Link>> {
        let (range, role) = (self.range.clone(), self.role());
        if let Some(adapter) = self.shared.adapter.as_ref().filter(|_| self.protocol == Protocol::Hipobj) {
            return adapter.link(&Arc::new(lend(self.region.view()?)), range, role);
        }
        let exposure = if role == Role::Target { exposure } else { Exposure::None };
        let mut link = EngineLink::new(&self.shared.roster, self.region.clone(), range, exposure)?;
        link.check = self.check.cloned();
        Ok(Box::new(link))
    }

    /// Connects to the server that sent `answer`, and returns whether that is to map the region.
    fn connect(&self, link: &mut Box<dyn Link>, answer: &Headers) -> Result<bool> {
        self.check_protocol(answer)?;
        let contact = Contact::read(answer, self.protocol, true).map_err(garbled)?;
        let landing = Landing::read(answer, self.protocol, self.op == Op::Put).map_err(garbled)?;
        if let (Contact::Pair { token, .. }, Landing::Pair { qpn, .. }) = (&contact, &landing)
            && token.qpn != *qpn
        {
            return Err(Mismatch.because("the server's answer has one QPN in its token and another in its header"));
        }
        let is_direct = self.may_be_direct()? && self.shared.roster.reach(&contact)?.path().provider == "shm";
        if is_direct {
            *link = self.link(Exposure::Region)?;
        }
        link.connect(&contact, landing).map(|()| is_direct)
    }

    /// Whether PREPARE may stand for READY too. It then has no session to cancel and could be replayed, so it lends
    /// nothing but a grant.
    fn may_be_eager(&self) -> Result<bool> {
        let pays = (self.protocol, self.op) == (Protocol::Farside, Op::Get) && self.range.len() <= MAX_EAGER;
        let Some(server) = pays.then(|| self.shared.roster.dialled()).flatten() else { return Ok(false) };
        Ok(!(self.may_be_direct()? && server.path().provider == "shm"))
    }

    /// Whether the server took an eager PREPARE for READY too. One that does not know our engine opens a session.
    fn is_served(&self, link: &mut dyn Link, prepare: &mut Pending<'_>) -> Result<bool> {
        let (start, timeout) = (Instant::now(), self.shared.settings.timeout);
        while link.received(start.elapsed().clamp(FIRST_LOOK, SLICE))?.is_none() {
            // A server that has restarted since the engines met may be about to answer.
            let is_lost = self.shared.roster.dialled().is_none();
            if let Some(answer) = prepare.poll(if is_lost { GRACE } else { Duration::ZERO }) {
                return Ok(!answer.as_ref().map_err(Error::clone)?.success()?.has(headers::SESSION));
            }
            if is_lost {
                return Err(ErrorKind::Wire.because("the server died, fell silent or closed its engine"));
            }
            (self.watch)().and_then(|()| prepare.check_time(start, timeout))?;
        }
        Ok(true)
    }

    fn may_be_direct(&self) -> Result<bool> {
        let is_allowed = match self.shared.settings.direct {
            Direct::Never => false,
            Direct::WholeRegions => self.range.len() == self.region.len(),
            Direct::Always => true,
        };
        let pays = (self.protocol, self.op) == (Protocol::Farside, Op::Get) && self.range.len() >= MIN_DIRECT;
        Ok(is_allowed && pays && self.region.view()?.file().is_some())
    }

    /// The data phase, which ends early if FINAL says that no data will come.
    fn transfer(&self, phase: Phase, link: &mut dyn Link, ready: &mut Pending<'_>) -> Result<()> {
        let mut succeeded = None;
        phase.run(link, &mut || {
            (self.watch)()?;
            let Some(answer) = ready.poll(Duration::ZERO) else { return Ok(()) };
            answer.as_ref().map_err(Error::clone)?.success()?;
            let is_late = succeeded.get_or_insert_with(Instant::now).elapsed() > GRACE;
            if is_late { Err(Mismatch.because("the server reports success, but no data moved")) } else { Ok(()) }
        })
    }

    /// What a failed data phase comes to. When the wire fails, the server often knows why.
    fn explain(&self, error: Error, ready: &mut Pending<'_>) -> Result<()> {
        if !matches!(error.kind(), ErrorKind::Wire | ErrorKind::Busy) {
            return Err(error);
        }
        match ready.poll(GRACE).and_then(|answer| answer.as_ref().ok()).map(Answer::success) {
            // The server had the whole write, and only its acknowledgement was lost.
            Some(Ok(_)) if error.kind() == ErrorKind::Busy => Ok(()),
            Some(Err(theirs)) if theirs.kind() != ErrorKind::Wire => Err(theirs),
            _ => Err(error),
        }
    }

    /// Any answer will do, or none: a session expires by itself.
    fn cancel(&self, session: u128) {
        let mut request = self.protocol.headers();
        messages::write_session(&mut request, session);
        let timeout = GRACE.min(self.shared.settings.timeout);
        if let Err(error) = self.shared.control.ask("POST", messages::CANCEL, request, timeout, &|| Ok(())) {
            tracing::debug!(%error, "cannot cancel a session");
        }
    }

    fn check_protocol(&self, answer: &Headers) -> Result<()> {
        let is_echoed = Protocol::read(answer).is_ok_and(|protocol| protocol == self.protocol);
        is_echoed.then_some(()).ok_or_else(|| Mismatch.because("the server's answer does not name our protocol"))
    }

    /// Checks a FINAL that reports success.
    fn conclude(&self, answer: &Headers, cookie: u32) -> Result<Outcome> {
        self.check_protocol(answer)?;
        if messages::read_cookie(answer).map_err(garbled)? != cookie {
            return Err(Mismatch.because("the server's answer has the wrong cookie"));
        }
        let (moved, size) = (answer.decimal(headers::TRANSFERRED).map_err(garbled)?, self.range.len());
        if moved != size as u64 {
            return Err(Mismatch.because(format!("the server reports {moved} bytes, not {size}")));
        }
        // This also fails if the region was closed meanwhile. The host cannot sum a GPU's memory.
        let memory = self.region.view()?;
        if let Some(theirs) = answer.optional(headers::CHECKSUM)?.filter(|_| memory.kind() == MemoryKind::Host) {
            checksum::verify(theirs, &memory, self.range.clone())?;
        }
        Ok(Outcome { size, etag: etag(answer, headers::ETAG), object_size: answer.decimal(headers::OBJECT_SIZE).ok() })
    }
}

/// Whether the server is sure to write no more: it has answered READY itself, or its process has ended.
fn has_stopped(link: &dyn Link, ready: &mut Pending<'_>) -> bool {
    match ready.poll(GRACE) {
        None => false,
        Some(Ok(answer)) => answer.headers.has(headers::PROTOCOL),
        Some(Err(_)) => (0..GRACE.div_duration_f32(SLICE) as usize).any(|_| {
            thread::sleep(SLICE);
            link.check().is_err()
        }),
    }
}

/// A header of the server's is wrong, not one of ours.
pub fn garbled(error: Error) -> Error {
    Mismatch.because(format!("the server's answer is malformed: {error}"))
}
