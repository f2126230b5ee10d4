//! The data phase, which is the same on every provider: one write that carries the cookie, checked where it lands.

#[cfg_attr(not(feature = "verbs"), path = "data/no_adapter.rs")]
mod adapter;
mod engines;
mod roster;

pub use adapter::Adapter;
pub use engines::{Check, EngineLink, Exposure};
pub use roster::Roster;

use crate::{
    ErrorKind::{Invalid, Mismatch, Timeout},
    Result,
    messages::{Contact, Landing},
};
use farside::Memory;
use std::{
    ops::{Deref, Range},
    ptr::NonNull,
    time::{Duration, Instant},
};

/// How often a wait looks whether it should give up. Data ends the wait at once.
pub const SLICE: Duration = Duration::from_millis(20);
/// A piece that stays in the cache.
const PIECE: usize = 256 << 10;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Role {
    Writer,
    Target,
}

/// What reached a target.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Arrival {
    Write {
        cookie: u32,
        len: u64,
    },
    /// Something with another opcode.
    Other,
}

/// One end of one transfer, on some provider. It is made for that transfer, so nothing of an earlier one can reach it,
/// and a target can take the write from the start. Dropping it stops it.
pub trait Link: Send {
    /// The bytes of its memory.
    fn size(&self) -> u64;

    fn contact(&self) -> Contact;

    fn landing(&self) -> Landing;

    /// Lets a target take the write before the writer's READY has been read, if `contact` says enough for that.
    fn expect(&mut self, _contact: &Contact) -> Result<()> {
        Ok(())
    }

    fn connect(&mut self, contact: &Contact, landing: Landing) -> Result<()>;

    /// Starts the write.
    fn write(&mut self, cookie: u32) -> Result<()>;

    /// Whether the write was delivered within `wait`.
    fn written(&mut self, wait: Duration) -> Result<bool>;

    fn received(&mut self, wait: Duration) -> Result<Option<Arrival>>;

    /// Fails if the other end is known to be gone.
    fn check(&self) -> Result<()> {
        Ok(())
    }

    /// Ends our own work on the memory, and takes back the key that was made for the transfer.
    fn stop(&mut self) -> Result<()>;
}

/// What both ends have agreed on.
#[derive(Clone, Copy)]
pub struct Phase {
    pub role: Role,
    pub cookie: u32,
    pub size: u64,
    pub allowance: Duration,
    /// How often it is watched.
    pub slice: Duration,
}

impl Phase {
    /// Moves the data over a connected link, unless `watch` objects. After a failure the link is stopped.
    ///
    /// The outcomes are `Timeout`, `Busy`, `Wire` and `Mismatch`.
    pub fn run(self, link: &mut dyn Link, watch: &mut dyn FnMut() -> Result<()>) -> Result<()> {
        self.attempt(link, watch).or_else(|error| link.stop().and(Err(error)))
    }

    fn attempt(self, link: &mut dyn Link, watch: &mut dyn FnMut() -> Result<()>) -> Result<()> {
        let Self { role, cookie, size, allowance, slice } = self;
        if size != link.size() {
            return Err(Invalid.because(format!("{size} bytes were asked for, but {} are staged", link.size())));
        }
        let start = Instant::now();
        if role == Role::Writer {
            link.write(cookie)?;
        }
        while let Some(left) = allowance.checked_sub(start.elapsed()) {
            let is_done = match role {
                Role::Writer => link.written(left.min(slice))?,
                Role::Target => link.received(left.min(slice))?.map(|it| self.verify(it)).transpose()?.is_some(),
            };
            if is_done {
                return Ok(());
            }
            watch().and_then(|()| link.check())?;
        }
        Err(Timeout.because(format!("the {size} bytes were not delivered within {allowance:?}")))
    }

    fn verify(self, arrival: Arrival) -> Result<()> {
        Err(Mismatch.because(match arrival {
            Arrival::Other => "what came is not a write with an immediate".into(),
            Arrival::Write { cookie, .. } if cookie != self.cookie => "the write has the wrong cookie".into(),
            Arrival::Write { len, .. } if len != self.size => {
                format!("the write is of {len} bytes, not {}; send it all as one write", self.size)
            }
            Arrival::Write { .. } => return Ok(()),
        }))
    }
}

/// Whether `provider` is verbs, and if so what follows its name.
pub fn verbs_settings(provider: &str) -> Option<&str> {
    let (name, settings) = provider.split_once(':').unwrap_or((provider, ""));
    name.trim().eq_ignore_ascii_case("verbs").then_some(settings)
}

/// The same bytes under a second name.
pub fn lend(owner: impl Deref<Target = Memory> + Send + Sync + 'static) -> Memory {
    let start = NonNull::new(owner.as_ptr()).expect("memory is never at address 0");
    // SAFETY: this is what `Memory` promises of itself, and the owner keeps it.
    unsafe { Memory::borrowed(start, owner.len(), owner.kind(), owner.is_writable(), owner) }
}

/// Gives `take` a copy of `range`, piece by piece.
pub fn each_piece(memory: &Memory, range: Range<usize>, mut take: impl FnMut(&[u8]) -> Result<()>) -> Result<()> {
    let mut buffer = vec![0; range.len().min(PIECE)];
    range.clone().step_by(PIECE).try_for_each(|start| {
        let piece = &mut buffer[..PIECE.min(range.end - start)];
        memory.read(start, piece)?;
        take(piece)
    })
}
