//! Getting an authenticated socket to an address.

use crate::{Address, Channel, handshake, poller::await_ready, spawn};
use farside_verbs_core::{Error, ErrorKind, Result};
use rustix::{
    event::PollFlags,
    io::Errno,
    net::{self, AddressFamily, SocketAddrUnix, SocketFlags, SocketType, sockopt},
};
use std::{
    io,
    net::{IpAddr, SocketAddr},
    os::fd::{AsFd, OwnedFd},
    sync::mpsc,
    time::{Duration, Instant},
};

/// How long one candidate has to itself before the next is tried beside it.
const HEAD_START: Duration = Duration::from_millis(50);

/// The addresses of a TCP socket.
#[derive(Clone, Copy)]
pub(crate) struct Ends {
    /// Ours, unless the kernel is to choose.
    pub from: Option<IpAddr>,
    pub to: SocketAddr,
}

/// A non-blocking TCP socket that is connected to `to`, and bound to `from` unless the kernel is to choose. It waits
/// for as long as `patience` says, and then asks again; `None` gives up.
pub fn connect_tcp(
    from: Option<IpAddr>,
    to: SocketAddr,
    mut patience: impl FnMut() -> Option<Duration>,
) -> io::Result<OwnedFd> {
    let family = if to.is_ipv4() { AddressFamily::INET } else { AddressFamily::INET6 };
    let socket = net::socket_with(family, SocketType::STREAM, SocketFlags::CLOEXEC | SocketFlags::NONBLOCK, None)?;
    from.map(|from| net::bind(&socket, &SocketAddr::new(from, 0))).transpose()?;
    match net::connect(&socket, &to) {
        Ok(()) | Err(Errno::INPROGRESS) => {}
        Err(cause) => return Err(cause.into()),
    }
    while !await_ready(socket.as_fd(), PollFlags::OUT, Some(patience().ok_or(Errno::TIMEDOUT)?)) {}
    Ok(sockopt::socket_error(&socket)?.map(|()| socket)?)
}

/// Dials one socket of `address`: a TCP one, or the Unix one for `None`.
pub(crate) fn dial(address: &Address, tcp: Option<Ends>, deadline: Instant) -> io::Result<Channel> {
    let left = || deadline.saturating_duration_since(Instant::now()).max(Duration::from_millis(1));
    let socket = match tcp {
        Some(Ends { from, to }) => connect_tcp(from, to, || deadline.checked_duration_since(Instant::now()))?,
        None => {
            let socket = net::socket_with(AddressFamily::UNIX, SocketType::STREAM, SocketFlags::CLOEXEC, None)?;
            // This bounds the wait for room in a frozen listener's backlog.
            sockopt::set_socket_timeout(&socket, sockopt::Timeout::Send, Some(left()))?;
            let name = SocketAddrUnix::new_abstract_name(address.unix_name().as_bytes())?;
            rustix::io::retry_on_intr(|| net::connect(&socket, &name))?;
            socket
        }
    };
    let mut channel = Channel::new(socket, tcp.map(|ends| ends.to))?;
    handshake::prove(&mut channel, &address.secret, deadline)?;
    Ok(channel)
}

/// Dials the Unix socket if it is on this host, and otherwise races the TCP ones.
pub(crate) fn dial_any(address: &Address, deadline: Instant) -> Result<Channel> {
    let who = format!("engine {}", address.engine);
    match dial(address, None, deadline) {
        Ok(channel) => return Ok(channel),
        Err(cause) if cause.kind() == io::ErrorKind::TimedOut => return Err(failure(&who, &cause)),
        Err(cause) if address.sockets.is_empty() => return Err(failure(&who, &cause)),
        Err(_) => {}
    }
    let candidates = address.sockets.iter().map(|to| Ends { from: None, to: *to }).collect();
    race(address, &who, candidates, deadline).map_err(|error| {
        if error.kind() != ErrorKind::PeerLost || !address.sockets.iter().all(|socket| socket.ip().is_loopback()) {
            return error;
        }
        let remedy = "It has exited, or it is on another host and listens on loopback only: set its `listen` address";
        Error::new(error.kind(), format!("{error}. {remedy}"))
    })
}

/// The first of `candidates` to connect to `who`. They are tried side by side, since some may lead nowhere, slowly.
pub(crate) fn race(address: &Address, who: &str, candidates: Vec<Ends>, deadline: Instant) -> Result<Channel> {
    let ((sender, results), mut failures) = (mpsc::channel(), Vec::new());
    let mut rest = candidates.iter().copied();
    while failures.len() < candidates.len() {
        if let Some(ends) = rest.next() {
            let (sender, address) = (sender.clone(), address.clone());
            spawn("farside-dial", move || drop(sender.send((ends.to, dial(&address, Some(ends), deadline)))))?;
        }
        match results.recv_timeout(HEAD_START) {
            Ok((_, Ok(channel))) => return Ok(channel),
            Ok((socket, Err(cause))) => failures.push(failure(&format!("{who} at {socket}"), &cause)),
            Err(_) => {}
        }
    }
    let kind = failures.iter().map(Error::kind).find(|kind| *kind != ErrorKind::PeerLost);
    let reasons: Vec<String> = failures.iter().map(Error::to_string).collect();
    Err(Error::new(kind.unwrap_or(ErrorKind::PeerLost), reasons.join("; ")))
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
