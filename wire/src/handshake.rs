//! Both ends of a socket prove that they know the listener's secret, without sending it.
//!
//! The dialler knocks with a nonce. The listener answers with its own nonce and an HMAC-SHA-256 of both. The dialler
//! checks that, and sends an HMAC under another label. The first two messages start with the format version.

use crate::{Channel, FORMAT_VERSION, random};
use hmac::{Hmac, Mac};
use serde::{Deserialize, Serialize};
use sha2::Sha256;
use std::{io, time::Instant};

type Nonce = [u8; 16];
pub(crate) type Proof = [u8; 32];

#[derive(Serialize, Deserialize)]
pub(crate) struct Knock {
    version: u8,
    nonce: Nonce,
}

#[derive(Serialize, Deserialize)]
struct Challenge {
    version: u8,
    nonce: Nonce,
    proof: Proof,
}

fn mac(secret: &[u8; 32], label: &[u8], knock: &Nonce, challenge: &Nonce) -> Hmac<Sha256> {
    let mac = Hmac::<Sha256>::new_from_slice(secret).expect("HMAC takes any key");
    mac.chain_update(label).chain_update(knock).chain_update(challenge)
}

fn check_version(version: u8) -> io::Result<()> {
    if version == FORMAT_VERSION {
        return Ok(());
    }
    let why =
        format!("it speaks format {version} and we speak {FORMAT_VERSION}; use one Farside release on both sides");
    Err(io::Error::new(io::ErrorKind::InvalidData, why))
}

/// The dialler's side. A listener with another secret gives [`io::ErrorKind::PermissionDenied`].
pub(crate) fn prove(channel: &mut Channel, secret: &[u8; 32], deadline: Instant) -> io::Result<()> {
    let nonce = random().map_err(io::Error::other)?;
    channel.send(&Knock { version: FORMAT_VERSION, nonce }, None)?;
    let challenge: Challenge = channel.receive(deadline)?;
    check_version(challenge.version)?;
    mac(secret, b"listener", &nonce, &challenge.nonce).verify_slice(&challenge.proof).map_err(|_| {
        io::Error::new(io::ErrorKind::PermissionDenied, "another engine, or another run of it, listens there")
    })?;
    channel.trust();
    channel.send(&Proof::from(mac(secret, b"dialler", &nonce, &challenge.nonce).finalize().into_bytes()), None)
}

/// The proof that a listener waits for.
pub(crate) struct Expected(Box<Hmac<Sha256>>);

/// The listener's answer to a knock.
pub(crate) fn challenge(channel: &Channel, secret: &[u8; 32], knock: &Knock) -> io::Result<Expected> {
    let nonce = random().map_err(io::Error::other)?;
    let proof = mac(secret, b"listener", &knock.nonce, &nonce).finalize().into_bytes().into();
    channel.send(&Challenge { version: FORMAT_VERSION, nonce, proof }, None)?;
    check_version(knock.version)?;
    Ok(Expected(Box::new(mac(secret, b"dialler", &knock.nonce, &nonce))))
}

impl Expected {
    /// Checks `proof` in constant time, and then trusts `channel`.
    pub(crate) fn check(&self, channel: &mut Channel, proof: &Proof) -> io::Result<()> {
        let wrong = |_| io::Error::new(io::ErrorKind::PermissionDenied, "it does not know the secret");
        self.0.clone().verify_slice(proof).map_err(wrong)?;
        channel.trust();
        Ok(())
    }
}
