//! Getting an authenticated socket to an address.

use crate::{Address, Channel, handshake, spawn};
use farside_verbs_core::{Error, ErrorKind, Result};
use rustix::{
    io::Errno,
    net::{self, AddressFamily, SocketAddrUnix, SocketFlags, SocketType, sockopt},
};
use std::{
    io,
    net::{SocketAddr, TcpStream},
    sync::mpsc,
    time::{Duration, Instant},
};

/// How long one candidate has to itself before the next is tried beside it.
const HEAD_START: Duration = Duration::from_millis(50);

/// Dials one socket of `address`: a TCP one, or the Unix one for `None`.
pub(crate) fn dial(address: &Address, tcp: Option<SocketAddr>, deadline: Instant) -> io::Result<Channel> {
    let left = || deadline.saturating_duration_since(Instant::now()).max(Duration::from_millis(1));
    let socket = match tcp {
        Some(socket) => TcpStream::connect_timeout(&socket, left())?.into(),
        None => {
            let socket = net::socket_with(AddressFamily::UNIX, SocketType::STREAM, SocketFlags::CLOEXEC, None)?;
            // This bounds the wait for room in a frozen listener's backlog.
            sockopt::set_socket_timeout(&socket, sockopt::Timeout::Send, Some(left()))?;
            let name = SocketAddrUnix::new_abstract_name(address.unix_name().as_bytes())?;
            rustix::io::retry_on_intr(|| net::connect(&socket, &name))?;
            socket
        }
    };
    let mut channel = Channel::new(socket, tcp)?;
    handshake::prove(&mut channel, &address.secret, deadline)?;
    Ok(channel)
}

/// Dials the Unix socket if it is on this host, and otherwise races the TCP ones: some may lead nowhere, slowly.
pub(crate) fn dial_any(address: &Address, deadline: Instant) -> Result<Channel> {
    let who = format!("engine {}", address.engine);
    let mut failures = Vec::new();
    match dial(address, None, deadline) {
        Ok(channel) => return Ok(channel),
        Err(cause) if cause.kind() == io::ErrorKind::TimedOut => return Err(failure(&who, &cause)),
        Err(cause) if address.sockets.is_empty() => return Err(failure(&who, &cause)),
        Err(_) => {}
    }
    let (sender, results) = mpsc::channel();
    let mut candidates = address.sockets.iter().copied();
    while failures.len() < address.sockets.len() {
        if let Some(socket) = candidates.next() {
            let (sender, address) = (sender.clone(), address.clone());
            spawn("farside-dial", move || drop(sender.send((socket, dial(&address, Some(socket), deadline)))))?;
        }
        match results.recv_timeout(HEAD_START) {
            Ok((_, Ok(channel))) => return Ok(channel),
            Ok((socket, Err(cause))) => failures.push(failure(&format!("{who} at {socket}"), &cause)),
            Err(_) => {}
        }
    }
    let mut text = failures.iter().map(Error::to_string).collect::<Vec<_>>().join("; ");
    let kind =
        failures.iter().map(Error::kind).find(|kind| *kind != ErrorKind::PeerLost).unwrap_or(ErrorKind::PeerLost);
    if kind == ErrorKind::PeerLost && address.sockets.iter().all(|socket| socket.ip().is_loopback()) {
        text += ". It has exited, or it is on another host and listens on loopback only: set its `listen` address";
    }
    Err(Error::new(kind, text))
}

/// The error for a socket to `who` that failed.
pub(crate) fn failure(who: &str, cause: &io::Error) -> Error {
    if let Some(errno @ (Errno::MFILE | Errno::NFILE | Errno::NOMEM)) = Errno::from_io_error(cause) {
        return Error::os(format_args!("open a socket to {who}"), errno);
    }
    let (kind, remedy) = match cause.kind() {
        io::ErrorKind::PermissionDenied if cause.raw_os_error().is_none() => {
            (ErrorKind::Stale, "; get its new address")
        }
        io::ErrorKind::InvalidData => (ErrorKind::Protocol, ""),
        _ => (ErrorKind::PeerLost, ""),
    };
    Error::new(kind, format!("cannot reach {who}: {cause}{remedy}"))
}
