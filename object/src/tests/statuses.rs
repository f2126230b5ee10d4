//! The status that the server gives each kind of request.

use super::{formats::TOKEN, *};
use crate::{
    connection::{Connection, Request},
    headers::*,
    messages::{CANCEL, PREPARE, READY},
    signature::sign,
};
use std::{
    io::{Read, Write},
    net::TcpStream,
    time::SystemTime,
};

/// A PREPARE of `hipobj-rc-v2` with nothing wrong. These servers have no device, so it gets 501.
fn hipobj(bed: &Bed, changes: &[(&'static str, &str)]) -> Answer {
    let right = [(headers::TOKEN, TOKEN), (PSN, "00000A"), (headers::COOKIE, "1A2B3C4D"), (OP, "PUT")];
    let right = changed(changed(Protocol::Hipobj.headers(), &right), &[(TARGET, "/b/k"), (SIZE, "4096")]);
    bed.post(0, PREPARE, changed(right, changes))
}

#[test]
fn malformed_prepare_is_400() {
    let bed = Bed::new();
    let tokens = [&TOKEN[2..], &TOKEN.replace("ffff", "zzzz"), &format!("00{}", &TOKEN[2..]), &format!("{TOKEN}:1")];
    let no_gid = TOKEN.replace("ffffc0000201", "000000000000");
    for (name, values) in [
        (PROTOCOL, &[""][..]),
        (headers::TOKEN, &tokens),
        (headers::TOKEN, &["", &no_gid]),
        (PSN, &["", "zz", "zzzzzz", "1", "000000", "1000000", "+00001", "0x0001"]),
        (headers::COOKIE, &["", "1234567", "123456789"]),
        (OP, &["", "put", "DELETE"]),
        (SIZE, &["", "0", "-1", "+1", "4k", "18446744073709551617"]),
        (OFFSET, &["100", "x"]),
        (
            TARGET,
            &["", "b/k", "/b", "/b/", "/b/%zz", "/b/%ff", "/b/%2e%2e/k", "/b/..%2Fk", "/b/k%00", "/b/k?partNumber=1"],
        ),
    ] {
        for value in values {
            assert_eq!(hipobj(&bed, &[(name, value)]).status, 400, "{name}: {value}");
        }
    }
}

#[test]
fn other_protocol_and_missing_device_are_501_with_the_marker() {
    let bed = Bed::new();
    for changes in [&[(PROTOCOL, "hipobj-rc-v3")][..], &[], &[(QPN, "11"), (OFFSET, "0"), (SIZE, "2147483647")]] {
        let answer = hipobj(&bed, changes);
        assert_eq!((answer.status, answer.headers.text(PROTOCOL_STATUS).unwrap()), (501, "unsupported"));
    }
}

#[test]
fn size_over_the_limit_is_413_before_the_object_is_looked_up() {
    let bed = Bed::new();
    for size in ["2147483648", "4294967297"] {
        assert_eq!(hipobj(&bed, &[(OP, "GET"), (SIZE, size)]).status, 413);
    }
}

#[test]
fn missing_object_is_404_and_uncovered_range_416() {
    let bed = Bed::new();
    let get = Manual::new(&bed, "shm", Op::Get, 10);
    let status = |changes| bed.post(0, PREPARE, changed(get.prepare_headers(), changes)).status;
    assert_eq!(status(&[]), 404);
    bed.seed("b/k", &[0; 10]);
    assert_eq!([status(&[(OFFSET, "1")]), status(&[(SIZE, "11")])], [416, 416]);
    assert_eq!([status(&[(OFFSET, "18446744073709551615")]), status(&[(OFFSET, "")])], [416, 200]);
    // Farside's own protocol has no limit of 2 GiB.
    fs::File::create(bed.path("b/k")).unwrap().set_len(5 << 30).unwrap();
    assert_eq!(status(&[(SIZE, "5368709120")]), 200);
}

#[test]
fn absence_is_not_the_value_zero() {
    let read = |changes: &[_]| {
        let right = changed(Headers::default(), &[(QPN, "11"), (ADDRESS, "0"), (RKEY, "0")]);
        Landing::read(&changed(right, changes), Protocol::Hipobj, true)
    };
    assert!(matches!(read(&[]), Ok(Landing::Pair { qpn: 0x11, buffer: Some(it) }) if (it.key, it.base) == (0, 0)));
    for name in [QPN, ADDRESS, RKEY] {
        assert_fails(read(&[(name, "")]), ErrorKind::Invalid, "missing");
    }
}

#[test]
fn bad_signature_is_403() {
    let bed = Bed::new();
    let status = |user: &Credentials, service, minutes: i64, tamper: &[_]| {
        let headers = changed(Protocol::Hipobj.headers(), &[("host", "h"), (SESSION, &"0".repeat(32))]);
        let mut request = Request { method: "POST".into(), path: CANCEL.into(), headers };
        let time = SystemTime::now() - Duration::from_mins(60) + Duration::from_mins((60 + minutes) as u64);
        sign(&mut request, user, service, time).unwrap();
        request.headers = changed(request.headers, tamper);
        let mut connection = Connection::new(TcpStream::connect(bed.server.address()).unwrap().into()).unwrap();
        connection.send_request(&request).unwrap();
        connection.next_answer(&request, PATIENCE).unwrap().unwrap().status
    };
    let user = &bed.users[1];
    for service in [Service::S3, Service::Hipobj] {
        assert_eq!([-20, -10, 0, 10, 20].map(|minutes| status(user, service, minutes, &[])), [403, 204, 204, 204, 403]);
    }
    for (id, secret) in [(user.access_key_id(), bed.users[0].secret()), ("hipobj-test-key", "hipobj-test-secret")] {
        assert_eq!(status(&Credentials::new(id, secret).unwrap(), Service::S3, 0, &[]), 403);
    }
    let other = "1".repeat(32);
    for tamper in [(SESSION, &*other), (QPN, "11"), ("host", ""), ("authorization", ""), ("x-amz-date", "soon")] {
        assert_eq!(status(user, Service::S3, 0, &[tamper]), 403, "{tamper:?}");
    }
}

#[test]
fn session_survives_a_wrong_ready_and_is_used_once() {
    let bed = Bed::new();
    bed.seed("b/k", &pattern(100, 1));
    let get = Manual::start(&bed, "tcp", Op::Get, 100);
    let ready = |user, changes: &[_]| bed.post(user, READY, changed(get.ready_headers(), changes)).status;
    assert_eq!([ready(0, &[(headers::COOKIE, "00000001")]), ready(1, &[])], [403, 403]);
    assert_eq!([ready(0, &[(DESCRIPTOR, "")]), ready(0, &[(PROTOCOL, "hipobj-rc-v2")])], [400, 400]);
    assert_eq!(ready(0, &[(SESSION, "ffffffffffffffffffffffffffffffff")]), 409);
    assert_eq!(bed.post(1, CANCEL, get.ready_headers()).status, 204);
    assert_eq!([ready(0, &[(PSN, "ignored")]), ready(0, &[])], [200, 409]);
    assert_eq!(contents(&get.region), pattern(100, 1));
}

#[test]
fn prepare_that_names_a_landing_is_also_ready_once_the_client_is_connected() {
    let bed = Bed::new();
    bed.seed("b/k", &pattern(100, 1));
    let mut get = Manual::new(&bed, "tcp", Op::Get, 100);
    let mut eager = get.prepare_headers();
    get.link.landing().write(&mut eager);
    get.prepared = bed.post(0, PREPARE, eager.clone()).success().unwrap().clone();
    assert_eq!(contents(&get.region), [0; 100]);
    get.link.connect(&get.contact(), get.landing()).unwrap();
    assert_eq!(get.ready().status, 200);

    get.region.write(0, &[0; 100]).unwrap();
    let last = bed.post(0, PREPARE, eager.clone());
    assert_eq!((last.headers.has(SESSION), last.headers.decimal(TRANSFERRED).unwrap()), (false, 100));
    assert_eq!((contents(&get.region), bed.server.load()), (pattern(100, 1), Load::default()));

    // The same request, once its grant has ended.
    get.link.stop().unwrap();
    get.region.write(0, &[0; 100]).unwrap();
    assert_eq!(outcome(&bed.post(0, PREPARE, eager)), (500, "TransferFailed"));
    assert_eq!(contents(&get.region), [0; 100]);
}

#[test]
fn cancel_is_204_however_often_and_ends_the_session() {
    let bed = Bed::new();
    for is_running in [false, true] {
        let put = Manual::start(&bed, "shm", Op::Put, 100);
        let mut ready = is_running.then(|| put.send_ready());
        assert!(ready.as_mut().is_none_or(|ready| ready.poll(Duration::from_millis(50)).is_none()));
        assert_eq!([(); 2].map(|()| bed.post(0, CANCEL, put.ready_headers()).status), [204, 204]);
        assert_eq!(ready.unwrap_or_else(|| put.send_ready()).wait(PATIENCE, &|| Ok(())).unwrap().status, 409);
        assert_eq!(bed.server.load(), Load::default());
    }
}

#[test]
fn expired_session_is_freed_and_its_ready_is_409() {
    let bed = Bed::with(|settings| settings.expiry = Duration::from_millis(30));
    for _ in 0..2 {
        let put = Manual::new(&bed, "shm", Op::Put, 100).prepare();
        bed.await_idle();
        assert_eq!(outcome(&put.ready()), (409, "NoSuchSession"));
    }
}

#[test]
fn client_that_goes_away_frees_its_session_at_once() {
    let bed = Bed::with(|settings| settings.expiry = 10 * PATIENCE);
    let put = Manual::start(&bed, "tcp", Op::Put, 100);
    assert_eq!(bed.server.load(), Load { sessions: 1, memory: 100, disk: 100 });
    put.roster.engine().close().unwrap();
    bed.await_idle();
}

#[test]
fn receiver_that_is_not_there_is_409_and_needs_a_new_prepare() {
    let bed = Bed::with(|settings| settings.timeout = Duration::from_millis(30));
    bed.seed("b/k", &[1; 100]);
    let get = Manual::new(&bed, "tcp", Op::Get, 100).prepare();
    assert_eq!(outcome(&get.ready()), (409, "ReceiverBusy"));
    assert_eq!(outcome(&get.ready()), (409, "NoSuchSession"));
}

#[test]
fn failed_write_is_500() {
    let bed = Bed::new();
    bed.seed("b/k", &[1; 100]);
    let mut get = Manual::start(&bed, "tcp", Op::Get, 100);
    get.link.stop().unwrap();
    assert_eq!(outcome(&get.ready()), (500, "TransferFailed"));
    assert_eq!(contents(&get.region), [0; 100]);
}

#[test]
fn each_limit_is_503_in_total_and_for_one_user() {
    let ample = ServerSettings::default().total;
    let limits: [fn(Load, u64) -> Load; 3] = [
        |ample, count| Load { sessions: count, ..ample },
        |ample, count| Load { memory: 100 * count, ..ample },
        |ample, count| Load { disk: 100 * count, ..ample },
    ];
    for limit in limits {
        let bed = Bed::with(|settings| (settings.total, settings.per_user) = (limit(ample, 3), limit(ample, 2)));
        let first = Manual::new(&bed, "shm", Op::Put, 100).prepare();
        let prepare = |user| bed.post(user, PREPARE, first.prepare_headers()).status;
        assert_eq!([0, 0, 1, 1].map(prepare), [200, 503, 200, 503]);
        bed.post(0, CANCEL, first.ready_headers());
        assert_eq!([1, 0].map(prepare), [200, 503]);
    }
}

#[test]
fn requests_that_are_not_ours_are_refused_and_change_nothing() {
    let bed = Bed::new();
    bed.seed("b/k", b"old");
    for (method, change) in [
        ("GET", ("accept", "*/*")),
        ("DELETE", ("accept", "*/*")),
        ("PUT", ("x-amz-copy-source", "/b/other")),
        ("PUT", (headers::TOKEN, TOKEN)),
        ("PUT", ("transfer-encoding", "chunked")),
    ] {
        let answer = bed.control(0).ask(method, "/b/k", changed(Headers::default(), &[change]), PATIENCE, &|| Ok(()));
        assert_eq!(answer.unwrap().status, 501, "{method} {change:?}");
    }
    for request in ["\x16\x03\x01 not HTTP\r\n\r\n".into(), format!("HEAD /b/k HTTP/1.1\r\na: {}", "x".repeat(40_000))]
    {
        let (mut stream, mut answer) = (TcpStream::connect(bed.server.address()).unwrap(), String::new());
        stream.write_all(request.as_bytes()).unwrap();
        stream.read_to_string(&mut answer).unwrap();
        assert!(answer.starts_with("HTTP/1.1 400 "), "{answer}");
    }
    assert_eq!(fs::read(bed.path("b/k")).unwrap(), b"old");
}
