//! A socket to an engine of this process, on which a test says what it likes.

use super::encode;
use farside::Engine;
use farside_wire::{Address, FORMAT_VERSION};
use hmac::{Hmac, Mac};
use std::{
    fs::File,
    io::{ErrorKind, Read},
    net::TcpStream,
    os::{
        fd::OwnedFd,
        linux::net::SocketAddrExt,
        unix::net::{SocketAddr, UnixStream},
    },
    time::Duration,
};

/// Only turns a hang into a failure.
const PATIENCE: Duration = Duration::from_secs(60);
const NONCE: [u8; 16] = [5; 16];

/// An engine's two listening sockets.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Way {
    Unix,
    Loopback,
}

pub struct Caller(File);

pub fn secret(engine: &Engine) -> [u8; 32] {
    *encode(&Address::parse(engine.address().as_bytes()).unwrap()).last_chunk().unwrap()
}

/// A control message with its length.
pub fn frame(body: &[u8]) -> Vec<u8> {
    [&(body.len() as u32).to_le_bytes(), body].concat()
}

/// The first message of a handshake.
pub fn knock(version: u8) -> Vec<u8> {
    frame(&encode(&(version, NONCE)))
}

impl Caller {
    pub fn new(engine: &Engine, way: Way) -> Self {
        let socket: OwnedFd = if way == Way::Unix {
            let name = SocketAddr::from_abstract_name(format!("farside-{}", engine.id())).unwrap();
            UnixStream::connect_addr(&name).unwrap().into()
        } else {
            let socket = Address::parse(engine.address().as_bytes()).unwrap().sockets[0];
            assert!(socket.ip().is_loopback());
            TcpStream::connect(socket).unwrap().into()
        };
        rustix::net::sockopt::set_socket_timeout(&socket, rustix::net::sockopt::Timeout::Recv, Some(PATIENCE)).unwrap();
        Self(socket.into())
    }

    /// A caller that has proved the secret.
    pub fn invited(engine: &Engine, way: Way) -> Self {
        let mut caller = Self::new(engine, way);
        let proof = caller.proof(&secret(engine));
        caller.say(&proof);
        caller
    }

    /// Knocks, and returns the message that answers the challenge with `secret`.
    pub fn proof(&mut self, secret: &[u8; 32]) -> Vec<u8> {
        self.say(&knock(FORMAT_VERSION));
        let (challenge, mac) = (self.hear().unwrap(), Hmac::<sha2::Sha256>::new_from_slice(secret).unwrap());
        frame(&mac.chain_update(b"dialler").chain_update(NONCE).chain_update(&challenge[1..17]).finalize().into_bytes())
    }

    /// The engine may have hung up already.
    pub fn say(&mut self, bytes: &[u8]) {
        let (mut rest, flags) = (bytes, rustix::net::SendFlags::NOSIGNAL);
        while let Ok(sent @ 1..) = rustix::net::send(&self.0, rest, flags) {
            rest = &rest[sent..];
        }
    }

    /// The next control message, unless the engine hangs up.
    pub fn hear(&mut self) -> Option<Vec<u8>> {
        let length = self.take(4)?;
        self.take(u32::from_le_bytes(length.try_into().unwrap()) as usize)
    }

    /// The next `len` bytes, unless the engine hangs up.
    pub fn take(&mut self, len: usize) -> Option<Vec<u8>> {
        let mut bytes = vec![0; len];
        match self.0.read_exact(&mut bytes) {
            Err(cause) if cause.kind() == ErrorKind::WouldBlock => panic!("the engine neither answered nor hung up"),
            result => result.ok().map(|()| bytes),
        }
    }

    /// Waits for the engine to hang up, and returns all that it said before.
    pub fn rest(mut self) -> Vec<u8> {
        std::iter::from_fn(|| self.take(1)).flatten().collect()
    }

    /// Says no more, and then is as [`Caller::rest`].
    pub fn leave(self) -> Vec<u8> {
        let _ = rustix::net::shutdown(&self.0, rustix::net::Shutdown::Write);
        self.rest()
    }
}
