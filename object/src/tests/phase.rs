//! The data phase: alone on a scripted link, and then inside the server.

use super::*;
use crate::{
    data::{Arrival, Phase, Role},
    store::Store,
};
use farside::Notify;

/// A link of 16 bytes whose waits give these results, and then nothing.
#[derive(Default)]
struct Scripted {
    results: Vec<Result<Option<Arrival>>>,
    calls: Vec<&'static str>,
}

impl Link for Scripted {
    fn size(&self) -> u64 {
        16
    }

    fn contact(&self) -> Contact {
        unreachable!("the data phase is after that")
    }

    fn landing(&self) -> Landing {
        Landing::Nowhere
    }

    fn connect(&mut self, _: &Contact, _: Landing) -> Result<()> {
        Ok(())
    }

    fn write(&mut self, _: u32) -> Result<()> {
        self.calls.push("write");
        Ok(())
    }

    fn written(&mut self, wait: Duration) -> Result<bool> {
        Ok(self.received(wait)?.is_some())
    }

    fn received(&mut self, wait: Duration) -> Result<Option<Arrival>> {
        self.calls.push(if wait.is_zero() { "poll" } else { "wait" });
        if self.results.is_empty() {
            thread::sleep(wait);
            return Ok(None);
        }
        self.results.remove(0)
    }

    fn stop(&mut self) -> Result<()> {
        self.calls.push("stop");
        Ok(())
    }
}

const RIGHT: Arrival = Arrival::Write { cookie: COOKIE, len: 16 };

fn run(role: Role, size: u64, results: Vec<Result<Option<Arrival>>>) -> (Result<()>, Vec<&'static str>) {
    let allowance = if results.is_empty() { Duration::from_millis(30) } else { PATIENCE };
    let mut link = Scripted { results, ..Scripted::default() };
    (
        Phase { role, cookie: COOKIE, size, allowance, slice: crate::data::SLICE }.run(&mut link, &mut || Ok(())),
        link.calls,
    )
}

#[test]
fn late_completion_is_awaited_on_the_link_and_not_polled_for() {
    let (outcome, calls) = run(Role::Writer, 16, vec![Ok(None), Ok(Some(RIGHT))]);
    assert!(outcome.is_ok());
    assert_eq!(calls, ["write", "wait", "wait"]);
}

#[test]
fn size_that_is_not_the_stagings_moves_nothing() {
    for size in [15, 4096, (1 << 32) + 16] {
        let (outcome, calls) = run(Role::Writer, size, vec![Ok(Some(RIGHT))]);
        assert_fails(outcome, ErrorKind::Invalid, "16 are staged");
        assert_eq!(calls, ["stop"]);
    }
}

#[test]
fn each_failure_is_distinct_and_stops_the_link() {
    let write = |cookie, len| vec![Ok(Some(Arrival::Write { cookie, len }))];
    for (role, results, kind, hint) in [
        (Role::Writer, vec![], ErrorKind::Timeout, "30ms"),
        (Role::Target, vec![], ErrorKind::Timeout, "30ms"),
        (Role::Writer, vec![Err(ErrorKind::Busy.because("retry counter"))], ErrorKind::Busy, "retry counter"),
        (Role::Target, vec![Err(ErrorKind::Wire.because("failed poll"))], ErrorKind::Wire, "failed poll"),
        (Role::Target, vec![Ok(Some(Arrival::Other))], ErrorKind::Mismatch, "not a write"),
        (Role::Target, write(COOKIE.swap_bytes(), 16), ErrorKind::Mismatch, "cookie"),
        (Role::Target, write(COOKIE, 8), ErrorKind::Mismatch, "8 bytes"),
    ] {
        let (outcome, calls) = run(role, 16, results);
        assert_fails(outcome, kind, hint);
        assert_eq!(calls.last(), Some(&"stop"));
    }
}

#[test]
fn put_that_moves_nothing_times_out_and_stores_nothing() {
    let bed = Bed::with(|settings| settings.timeout = Duration::from_millis(200));
    // The first READY may find the client's engine not yet heard of.
    let put = (0..100).map(|_| Manual::start(&bed, "tcp", Op::Put, 4096)).map(|put| (put.ready(), put));
    let (answer, mut put) = put.into_iter().find(|(answer, _)| answer.status != 409).unwrap();
    assert_eq!(outcome(&answer), (408, "RequestTimeout"));
    assert_eq!(bed.server.load(), Load::default());
    put.link.write(COOKIE).unwrap();
    assert_fails(put.link.written(PATIENCE), ErrorKind::Wire, "");
    assert!(!bed.path("b").exists());
}

#[test]
fn write_may_overtake_ready() {
    let bed = Bed::new();
    let mut put = Manual::start(&bed, "tcp", Op::Put, 4096);
    put.write(COOKIE);
    assert_eq!(outcome(&put.ready()), (200, ""));
    assert_eq!(fs::read(bed.path("b/k")).unwrap(), pattern(4096, 1));
}

#[test]
fn completion_of_an_earlier_attempt_is_not_taken_for_this_one() {
    let bed = Bed::new();
    let mut first = Manual::start(&bed, "tcp", Op::Put, 4096);
    first.write(COOKIE);
    assert_eq!(bed.post(0, messages::CANCEL, first.ready_headers()).status, 204);

    // The same cookie and size, so only the attempt tells the two apart.
    let mut second = Manual::start(&bed, "tcp", Op::Put, 4096);
    let Landing::Region { receipt, .. } = first.landing() else { panic!("a PUT lands in a region") };
    let payload = [&[1][..], &COOKIE.to_be_bytes(), &4096u64.to_be_bytes()].concat();
    second.roster.reach(&second.contact()).unwrap().notify(Notify::Receipt(receipt, &payload)).unwrap();
    second.write(COOKIE + 1);
    assert_eq!(outcome(&second.ready()), (500, "TransferMismatch"));
    assert!(!bed.path("b").exists());
}

#[test]
fn staging_is_zeroed_and_shut_before_the_object_is_stored() {
    for size in [4096, 2 << 20] {
        let bed = Bed::new();
        bed.seed("b/k", &pattern(size, 2));
        let mut put = Manual::start(&bed, "shm", Op::Put, size);
        let Landing::Region { descriptor, .. } = put.landing() else { panic!("a PUT lands in a region") };
        let (peer, seen) = (put.roster.reach(&put.contact()).unwrap(), put.roster.engine().alloc(size).unwrap());
        let staging = peer.region(descriptor).unwrap();
        peer.read(&seen, 0, &staging, 0, size, None).unwrap().wait().unwrap();
        assert!(contents(&seen) == vec![0; size]);

        // The client goes on writing other bytes for as long as it can.
        put.write(COOKIE);
        let mut ready = put.send_ready();
        let scribble = |round| {
            seen.write(0, &[round as u8; 4096]).unwrap();
            peer.write(&seen, 0, &staging, 0, 4096, None).and_then(|write| write.wait())
        };
        let start = Instant::now();
        let refused = (1..).find(|round| scribble(*round).is_err() || start.elapsed() > PATIENCE).unwrap();
        let at_refusal = (ready.wait(PATIENCE, &|| Ok(())).unwrap().status, fs::read(bed.path("b/k")).unwrap());
        assert!(scribble(refused + 1).is_err());
        assert!(at_refusal == (200, fs::read(bed.path("b/k")).unwrap()));
        assert!(at_refusal.1[4096..] == pattern(size, 1)[4096..]);
    }
}

#[test]
fn get_gives_no_way_into_its_staging() {
    let bed = Bed::new();
    bed.seed("b/k", &[7; 4096]);
    let get = Manual::new(&bed, "shm", Op::Get, 4096).prepare();
    assert!(!get.prepared.has(headers::DESCRIPTOR));
}

#[test]
fn file_that_shrinks_under_a_get_fails_only_that_get() {
    const SIZE: usize = 4 << 20;
    let bed = Bed::new();
    for provider in ["shm", "tcp"] {
        bed.seed("b/k", &pattern(SIZE, 1));
        let get = Manual::start(&bed, provider, Op::Get, SIZE);
        fs::File::options().write(true).open(bed.path("b/k")).unwrap().set_len(10_000).unwrap();
        assert_eq!(outcome(&get.ready()), (500, "ObjectChanged"), "{provider}");
        let (engine, client) = bed.client(provider);
        let region = engine.alloc(10_000).unwrap();
        client.get("b/k", &region).unwrap();
        assert!(contents(&region) == pattern(SIZE, 1)[..10_000]);
    }
}

#[test]
fn get_sends_the_version_that_it_was_prepared_with() {
    const SIZE: usize = 1 << 20;
    let bed = Bed::new();
    bed.seed("b/k", &pattern(SIZE, 1));
    let (get, (engine, client)) = (Manual::start(&bed, "shm", Op::Get, SIZE), bed.client("shm"));
    client.put("b/k", &engine.register(vec![2; 10]).unwrap()).unwrap();
    assert_eq!(outcome(&get.ready()), (200, ""));
    assert!(contents(&get.region) == pattern(SIZE, 1));
}

#[test]
fn put_whose_source_fails_its_check_is_not_stored() {
    let bed = Bed::new();
    let mut put = Manual::start(&bed, "tcp", Op::Put, 4096);
    put.link.check = Some(Arc::new(|| Err(ErrorKind::Changed.because("torn"))));
    put.link.write(COOKIE).unwrap();
    assert_fails(put.link.written(PATIENCE), ErrorKind::Changed, "torn");
    let mut ready = put.send_ready();
    assert!(ready.poll(Duration::from_millis(100)).is_none());
    // Its engine stays, and it sends no CANCEL.
    drop(ready);
    bed.await_idle();
    assert!(!bed.path("b").exists());
}

#[test]
fn put_that_is_cancelled_while_it_syncs_replaces_nothing() {
    let bed = Bed::new();
    bed.seed("b/k", b"old");
    let (store, key) = (Store::open(&bed.path("")).unwrap(), Key::new("b/k").unwrap());
    let cancelled = || Err::<(), _>(ErrorKind::Expired.because("cancelled"));
    assert_fails(store.commit(&mut store.draft(&key, 1).unwrap(), &key, cancelled), ErrorKind::Expired, "cancelled");
    assert_eq!(fs::read(bed.path("b/k")).unwrap(), b"old");
}

#[test]
fn mute_server_costs_one_timeout_whatever_the_size() {
    let (bed, mute) = (Bed::new(), std::net::TcpListener::bind("127.0.0.1:0").unwrap());
    let settings = ClientSettings { timeout: Duration::from_millis(50), ..Default::default() };
    let (engine, client) = bed.client_of(&mute.local_addr().unwrap().to_string().parse().unwrap(), "tcp", settings);
    let region = engine.register(farside::Memory::private(1 << 30).unwrap()).unwrap();
    assert_fails(client.put("b/k", &region), ErrorKind::Timeout, "within 50ms");
}
