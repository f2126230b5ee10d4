//! The wrapping of what users carry between processes: a kind, the format version, the body, and a CRC-32.

use crate::FORMAT_VERSION;
use farside_verbs_core::{Error, Result};
use serde::{Serialize, de::DeserializeOwned};

/// What an envelope holds. The value is its first byte.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(u8)]
pub enum Kind {
    /// An engine's address.
    Address = b'f',
    /// A region, or a grant of one range.
    Region = b'R',
    /// A grant of pages.
    Pages = b'P',
}

impl Kind {
    fn name(self) -> &'static str {
        match self {
            Self::Address => "an engine's address",
            Self::Region => "a region's descriptor",
            Self::Pages => "a descriptor of granted pages",
        }
    }

    fn taken_by(self) -> &'static str {
        match self {
            Self::Address => "connect",
            Self::Region => "region",
            Self::Pages => "granted_pages",
        }
    }
}

/// Wraps `body`.
pub fn seal(kind: Kind, body: &impl Serialize) -> Vec<u8> {
    let mut bytes = postcard::to_extend(body, vec![kind as u8, FORMAT_VERSION]).expect("a vector has room");
    bytes.extend(crc32fast::hash(&bytes).to_le_bytes());
    bytes
}

/// Unwraps `bytes`, or says what they are instead.
pub fn open<T: DeserializeOwned>(kind: Kind, bytes: &[u8]) -> Result<T> {
    let Some(([found, version, body @ ..], sum)) = bytes.split_last_chunk() else { return Err(garbled(kind, bytes)) };
    let intact = crc32fast::hash(&bytes[..bytes.len() - sum.len()]) == u32::from_le_bytes(*sum);
    let other = [Kind::Address, Kind::Region, Kind::Pages].into_iter().find(|other| *other as u8 == *found);
    match other {
        Some(other) if other != kind && (intact || other == Kind::Address) => Err(Error::invalid(format!(
            "expected {} but got {}; give that to `{}`",
            kind.name(),
            other.name(),
            other.taken_by()
        ))),
        Some(_) if intact && *version != FORMAT_VERSION => Err(Error::invalid(format!(
            "{} has format {version} and this engine reads format {FORMAT_VERSION}; use one Farside release on both sides",
            kind.name()
        ))),
        Some(_) if intact => postcard::from_bytes(body).map_err(|_| garbled(kind, bytes)),
        _ => Err(garbled(kind, bytes)),
    }
}

pub(crate) fn garbled(kind: Kind, bytes: &[u8]) -> Error {
    Error::invalid(format!(
        "these {} bytes are not {}: they are cut short, garbled or something else; pass it on whole and unchanged",
        bytes.len(),
        kind.name()
    ))
}
