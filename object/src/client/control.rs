//! A client's signed requests, on connections that it keeps.

use crate::{
    Credentials, Endpoint, Error, ErrorKind, Result, Service,
    connection::{Answer, Connection, Request},
    data::SLICE,
    headers::Headers,
    signature,
};
use farside_verbs_core::sync::lock;
use std::{
    io,
    net::{IpAddr, SocketAddr, TcpStream, ToSocketAddrs},
    sync::{Arc, Mutex},
    time::{Duration, Instant, SystemTime},
};

/// A connection is not used after it has been idle for longer, so that the server does not close it under a request.
const MAX_IDLE: Duration = Duration::from_secs(30);

pub struct Control {
    endpoint: Endpoint,
    credentials: Credentials,
    service: Service,
    idle: Mutex<Vec<(Connection, Instant)>>,
}

/// A request that has been sent.
pub struct Pending<'a> {
    control: &'a Control,
    request: Request,
    /// `None` once the outcome is known.
    connection: Option<Connection>,
    outcome: Option<Result<Answer>>,
}

impl Control {
    pub fn new(endpoint: &Endpoint, credentials: Credentials, service: Service) -> Self {
        Self { endpoint: endpoint.clone(), credentials, service, idle: Mutex::default() }
    }

    pub fn endpoint(&self) -> &Endpoint {
        &self.endpoint
    }

    pub fn is_on_loopback(&self) -> bool {
        let (host, _) = self.endpoint.host_and_port();
        host == "localhost" || host.parse().is_ok_and(|ip: IpAddr| ip.is_loopback())
    }

    /// Sends a request, and waits for its answer.
    pub fn ask(
        &self,
        method: &str,
        path: &str,
        headers: Headers,
        timeout: Duration,
        watch: &dyn Fn() -> Result<()>,
    ) -> Result<Answer> {
        let mut pending = self.send(method, path, headers, timeout, watch)?;
        pending.wait(timeout, watch)?;
        pending.outcome.take().expect("the wait has ended")
    }

    pub fn send(
        &self,
        method: &str,
        path: &str,
        mut headers: Headers,
        timeout: Duration,
        watch: &dyn Fn() -> Result<()>,
    ) -> Result<Pending<'_>> {
        headers.set("host", self.endpoint.authority());
        let mut request = Request { method: method.into(), path: path.into(), headers };
        signature::sign(&mut request, &self.credentials, self.service, SystemTime::now())?;
        let mut connection = self.connection(timeout, watch)?;
        connection.send_request(&request).map_err(|cause| self.unreachable(cause))?;
        Ok(Pending { control: self, request, connection: Some(connection), outcome: None })
    }

    fn connection(&self, timeout: Duration, watch: &dyn Fn() -> Result<()>) -> Result<Connection> {
        while let Some((mut connection, since)) = { lock(&self.idle).pop() } {
            if since.elapsed() < MAX_IDLE && connection.is_idle() {
                return Ok(connection);
            }
        }
        let mut cause = io::ErrorKind::AddrNotAvailable.into();
        for address in self.endpoint.host_and_port().to_socket_addrs().map_err(|cause| self.unreachable(cause))? {
            let mut objection = Ok(());
            let goes_on = || {
                objection = watch();
                objection.is_ok()
            };
            match dial(address, timeout, goes_on).and_then(|stream| Connection::new(Arc::new(stream))) {
                Ok(connection) => return Ok(connection),
                Err(error) => cause = objection.map(|()| error)?,
            }
        }
        Err(self.unreachable(cause))
    }

    fn unreachable(&self, cause: io::Error) -> Error {
        let text = format!("cannot talk to {}: {cause}; check that an object server runs there", self.endpoint);
        ErrorKind::Unreachable.because(text)
    }
}

/// As [`TcpStream::connect_timeout`], for as long as it `goes_on`.
fn dial(address: SocketAddr, timeout: Duration, mut goes_on: impl FnMut() -> bool) -> io::Result<TcpStream> {
    let start = Instant::now();
    let patience = || timeout.checked_sub(start.elapsed()).filter(|_| goes_on()).map(|left| left.min(SLICE));
    let stream = TcpStream::from(farside_wire::connect_tcp(None, address, patience)?);
    stream.set_nonblocking(false).map(|()| stream)
}

impl Pending<'_> {
    /// The answer, or why there will be none; `None` if neither is known after `wait`.
    pub fn poll(&mut self, wait: Duration) -> Option<&Result<Answer>> {
        if let Some(connection) = &mut self.connection {
            let outcome = connection.next_answer(&self.request, wait).transpose()?;
            let kept = self.connection.take().filter(|connection| connection.reusable && outcome.is_ok());
            lock(&self.control.idle).extend(kept.map(|connection| (connection, Instant::now())));
            self.outcome = Some(outcome.map_err(|cause| self.control.unreachable(cause)));
        }
        self.outcome.as_ref()
    }

    /// Fails once `timeout` has passed since `start`.
    pub fn check_time(&self, start: Instant, timeout: Duration) -> Result<()> {
        let late =
            || ErrorKind::Timeout.because(format!("{} did not answer within {timeout:?}", self.control.endpoint));
        (start.elapsed() < timeout).then_some(()).ok_or_else(late)
    }

    /// Waits for the answer, unless `watch` objects.
    pub fn wait(&mut self, timeout: Duration, watch: &dyn Fn() -> Result<()>) -> Result<&Answer> {
        let start = Instant::now();
        while self.poll(SLICE.min(timeout)).is_none() {
            watch().and_then(|()| self.check_time(start, timeout))?;
        }
        self.outcome.as_ref().expect("the poll found it").as_ref().map_err(Error::clone)
    }
}
