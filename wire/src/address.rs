//! An engine's address: where it listens, and the secret that it asks for.

use crate::envelope::{self, Kind};
use base64::{Engine, engine::general_purpose::URL_SAFE_NO_PAD};
use farside_verbs_core::{EngineId, Result};
use serde::{Deserialize, Serialize};
use std::net::SocketAddr;

const PREFIX: &str = "farside:";

/// All that it takes to connect to one run of an engine. It has no `Debug`, so that it stays out of logs.
#[derive(Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Address {
    /// The engine. Its Unix socket is named after this.
    pub engine: EngineId,
    /// Where it may be reached by TCP, in order of preference.
    pub sockets: Vec<SocketAddr>,
    pub(crate) secret: [u8; 32],
}

impl Address {
    /// One word of ASCII, fit for pasting.
    pub fn to_text(&self) -> String {
        format!("{PREFIX}{}", URL_SAFE_NO_PAD.encode(envelope::seal(Kind::Address, self)))
    }

    /// Reads [`Address::to_text`], ignoring the white space and quotes that copying adds.
    pub fn parse(text: &[u8]) -> Result<Self> {
        let word: Vec<u8> = text.iter().copied().filter(|c| !c.is_ascii_whitespace() && !b"'\"".contains(c)).collect();
        match word.split_at_checked(PREFIX.len()) {
            Some((prefix, rest)) if prefix.eq_ignore_ascii_case(PREFIX.as_bytes()) => {
                let sealed = URL_SAFE_NO_PAD.decode(rest).map_err(|_| envelope::garbled(Kind::Address, text))?;
                envelope::open(Kind::Address, &sealed)
            }
            // Perhaps a descriptor; `open` then says so.
            _ => envelope::open(Kind::Address, text),
        }
    }

    /// The name of the engine's socket in the abstract namespace, which leaves no file behind.
    pub(crate) fn unix_name(&self) -> String {
        format!("farside-{}", self.engine)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn address() -> Address {
        Address { engine: EngineId(7), sockets: vec!["[::1]:9".parse().unwrap()], secret: [3; 32] }
    }

    #[test]
    fn survives_pasting() {
        let text = address().to_text();
        let pasted = format!(" '{}\r\n{}' \n", text[..30].replace("farside", "Farside"), &text[30..]);
        assert!(Address::parse(pasted.as_bytes()).unwrap() == address());
    }

    #[test]
    fn any_cut_or_changed_character_is_refused() {
        let text = address().to_text().into_bytes();
        for at in 0..text.len() {
            assert!(Address::parse(&text[..at]).is_err());
            let mut changed = text.clone();
            changed[at] = if changed[at] == b'0' { b'1' } else { b'0' };
            assert!(Address::parse(&changed).is_err());
        }
    }
}
