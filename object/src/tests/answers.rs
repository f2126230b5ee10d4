//! The client, before a server whose answers are changed on their way.

use super::*;
use crate::{
    Direct,
    connection::{Connection, Request},
    headers::*,
    messages::{CANCEL, PREPARE, READY},
};
use std::{
    net::{TcpListener, TcpStream},
    sync::{
        Mutex,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
};

const SIZE: usize = 2 << 20;

/// Gets `b/k` some `times` through a proxy that leaves each answer to `reply`, which may ask the server. Returns the
/// outcome, the region, and the paths that were requested.
fn get_through(
    settings: ClientSettings,
    times: usize,
    reply: impl Fn(&Request, &dyn Fn() -> Answer) -> Answer + Sync,
) -> (Result<()>, Region, Vec<String>) {
    let (bed, listener) = (Bed::new(), TcpListener::bind("127.0.0.1:0").unwrap());
    let (address, paths, is_over) = (listener.local_addr().unwrap(), Mutex::new(Vec::new()), AtomicBool::new(false));
    bed.seed("b/k", &pattern(SIZE, 1));
    let serve = |stream: TcpStream| {
        let mut client = Connection::new(stream.into()).unwrap();
        while let Ok(Some(mut request)) = client.next_request(PATIENCE) {
            request.headers.remove(CONTENT_LENGTH);
            paths.lock().unwrap().push(request.path.clone());
            let ask = || {
                let mut server = Connection::new(TcpStream::connect(bed.server.address()).unwrap().into()).unwrap();
                server.send_request(&request).unwrap();
                server.next_answer(&request, PATIENCE).unwrap().unwrap()
            };
            client.send_answer(reply(&request, &ask)).unwrap();
        }
    };
    let (outcome, region) = thread::scope(|scope| {
        scope.spawn(|| {
            // Relaxed: the connection that follows the store orders it.
            for stream in listener.incoming().flatten().take_while(|_| !is_over.load(Relaxed)) {
                scope.spawn(|| serve(stream));
            }
        });
        let (engine, client) = bed.client_of(&address.to_string().parse().unwrap(), "shm", settings);
        let region = engine.alloc(SIZE).unwrap();
        let get = |_| {
            region.write(0, &vec![0; SIZE])?;
            client.get_range("b/k", 0, &region, 0..SIZE).map(drop)
        };
        let outcome = (0..times).try_for_each(get);
        is_over.store(true, Relaxed);
        TcpStream::connect(address).map(|_| (outcome, region)).unwrap()
    });
    (outcome, region, paths.into_inner().unwrap())
}

/// With these changes to the answer at `path`.
fn get_with(path: &str, status: u16, changes: &[(&'static str, &str)]) -> Result<()> {
    let reply = |request: &Request, ask: &dyn Fn() -> Answer| match ask() {
        answer if request.path == path => Answer::new(status, changed(answer.headers, changes)),
        answer => answer,
    };
    let (outcome, region, _) = get_through(ClientSettings::default(), 1, reply);
    outcome.inspect(|()| assert!(contents(&region) == pattern(SIZE, 1)))
}

#[test]
fn final_must_echo_the_protocol_the_cookie_and_the_size() {
    get_with(READY, 204, &[(ETAG, "")]).unwrap();
    for (change, hint) in [
        ((PROTOCOL, ""), "protocol"),
        ((headers::COOKIE, ""), "cookie"),
        ((headers::COOKIE, "00000000"), "cookie"),
        ((TRANSFERRED, "1"), "1 bytes"),
        ((CHECKSUM, "CRC64NVME rosUhgp5mIg="), "checksum"),
    ] {
        assert_fails(get_with(READY, 200, &[change]), ErrorKind::Mismatch, hint);
    }
    assert_fails(get_with(PREPARE, 200, &[(SESSION, "1")]), ErrorKind::Mismatch, "malformed");
    assert_fails(get_with(READY, 502, &[]), ErrorKind::Wire, "502");
}

#[test]
fn success_without_data_is_a_failure() {
    let (outcome, ..) = get_through(ClientSettings::default(), 1, |request, ask| match &*request.path {
        READY => Answer::new(200, changed(request.headers.clone(), &[(TRANSFERRED, &SIZE.to_string())])),
        _ => ask(),
    });
    assert_fails(outcome, ErrorKind::Mismatch, "no data moved");
}

#[test]
fn full_or_busy_server_gets_a_new_prepare() {
    let refusals = Mutex::new(vec![(PREPARE, 429), (PREPARE, 503), (READY, 409), (CANCEL, 404)]);
    let settings = ClientSettings { direct: Direct::Never, ..Default::default() };
    let (outcome, region, paths) = get_through(settings, 1, |request, ask| {
        let refusal = refusals.lock().unwrap().extract_if(.., |(path, _)| *path == request.path).next();
        refusal.map_or_else(ask, |(_, status)| Answer::new(status, Headers::default()))
    });
    assert!(outcome.is_ok() && contents(&region) == pattern(SIZE, 1));
    // The gateway keeps a busy session, so it is cancelled.
    assert_eq!(paths[..6], [PREPARE, PREPARE, PREPARE, READY, CANCEL, PREPARE]);
}

#[test]
fn connected_client_needs_no_ready_unless_it_lends_a_whole_region() {
    for (direct, second) in [(Direct::Never, &[PREPARE][..]), (Direct::WholeRegions, &[PREPARE, READY])] {
        let (outcome, region, paths) = get_through(ClientSettings { direct, ..Default::default() }, 2, |_, ask| ask());
        assert!(outcome.is_ok() && contents(&region) == pattern(SIZE, 1));
        assert_eq!(paths, [&[PREPARE, READY], second].concat());
    }
}

#[test]
fn eager_get_that_is_refused_or_gets_no_data_fails() {
    for (status, kind, hint) in [(404, ErrorKind::NotFound, "404"), (200, ErrorKind::Mismatch, "no data moved")] {
        let settings = ClientSettings { direct: Direct::Never, ..Default::default() };
        let (outcome, ..) = get_through(settings, 2, |request, ask| {
            let is_eager = request.path == PREPARE && request.headers.has(RECEIPT);
            if is_eager { Answer::new(status, request.headers.clone()) } else { ask() }
        });
        assert_fails(outcome, kind, hint);
    }
}
