//! The two ends tell each other their endpoints' names over the link's socket, the initiator first.

use crate::endpoint::{MAX_NAME, Tenant};
use farside_verbs_core::{Error, ErrorKind, Result, Role};
use farside_wire::{Poller, Readiness};
use rustix::{
    io::Errno,
    net::{RecvFlags, SendFlags, recv, send},
};
use std::{os::fd::OwnedFd, sync::Arc};

/// A name padded with zeros, and then the index of a context.
type Bytes = [u8; MAX_NAME + 1];

pub struct Greeting {
    role: Role,
    socket: Arc<OwnedFd>,
    /// Watches the socket until the peer's greeting is whole.
    poller: Arc<Poller>,
    ours: Bytes,
    theirs: Bytes,
    received: usize,
}

impl Greeting {
    pub fn start(role: Role, tenant: &Tenant, token: usize, name: &[u8], context: usize) -> Result<Self> {
        let (socket, poller, mut ours) = (tenant.socket.clone(), tenant.poller.clone(), [0; MAX_NAME + 1]);
        ours[..name.len()].copy_from_slice(name);
        ours[MAX_NAME] = context as u8;
        poller.add(&socket, token, Readiness::Readable)?;
        let greeting = Self { role, socket, poller, ours, theirs: [0; MAX_NAME + 1], received: 0 };
        if role == Role::Initiator {
            // If the peer has hung up, `advance` finds that and reports a broken link, which is worth another try.
            let _ = greeting.speak();
        }
        Ok(greeting)
    }

    /// A new socket has room for all of it.
    fn speak(&self) -> Result<()> {
        let sent = send(&self.socket, &self.ours, SendFlags::NOSIGNAL);
        if sent == Ok(self.ours.len()) { Ok(()) } else { Err(hung_up()) }
    }

    /// Returns whether anything came.
    #[inline]
    pub fn advance(&mut self) -> Result<bool> {
        if self.peer().is_some() {
            return Ok(false);
        }
        self.received += match recv(&self.socket, &mut self.theirs[self.received..], RecvFlags::DONTWAIT) {
            Err(Errno::AGAIN | Errno::INTR) => return Ok(false),
            Ok((len @ 1.., _)) => len,
            _ => return Err(hung_up()),
        };
        if self.peer().is_some() {
            self.poller.remove(&self.socket);
            if self.role == Role::Target {
                self.speak()?;
            }
        }
        Ok(true)
    }

    /// The peer's name and context, once they have come.
    #[inline]
    pub fn peer(&self) -> Option<(&[u8], u8)> {
        (self.received == self.theirs.len()).then(|| (&self.theirs[..MAX_NAME], self.theirs[MAX_NAME]))
    }
}

impl Drop for Greeting {
    fn drop(&mut self) {
        self.poller.remove(&self.socket);
    }
}

fn hung_up() -> Error {
    Error::new(ErrorKind::Transport, "the other end closed the link")
}
