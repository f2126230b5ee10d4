//! The states that only make short exchanges faster, on real sockets.

use crate::{queue::TcpQueue, socket::Socket};
use farside_verbs_core::{Card, Events, LinkId, Op, Queue, RemoteKey, Role, Segment, Sleep, Work};
use farside_wire::stream::Stream;
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use std::{
    io::{Read, Write},
    net::{TcpListener, TcpStream},
    os::fd::{AsFd, OwnedFd},
    sync::Arc,
    time::{Duration, Instant},
};

const PATIENCE: Duration = Duration::from_secs(30);

fn pair() -> [TcpStream; 2] {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let ends = [TcpStream::connect(listener.local_addr().unwrap()).unwrap(), listener.accept().unwrap().0];
    ends.iter().for_each(|end| end.set_nodelay(true).unwrap());
    ends
}

fn non_blocking(end: TcpStream) -> Arc<OwnedFd> {
    end.set_nonblocking(true).unwrap();
    Arc::new(end.into())
}

fn is_readable(fd: impl AsFd, within: Duration) -> bool {
    poll(&mut [PollFd::new(&fd, PollFlags::IN)], Some(&Timespec::try_from(within).unwrap())) == Ok(1)
}

fn work(id: usize, op: Op, segments: &[Segment; 1]) -> Work {
    let (id, remote, bytes) = (id as u64, std::ptr::null(), segments[0].len);
    Work { id, op, signalled: true, bulk: false, staged: false, local_key: 0, remote, segments, bytes }
}

fn until(mut done: impl FnMut() -> bool) {
    let since = Instant::now();
    while !done() {
        assert!(since.elapsed() < PATIENCE);
        std::thread::yield_now();
    }
}

#[test]
fn bytes_that_are_left_in_the_socket_are_read_once() {
    let [mut theirs, ours] = pair();
    let (mut socket, mut left) = (Socket::new(non_blocking(ours), Role::Target), 0);
    for (round, len) in [24, 40, 1, 90, 199, 201, 7, 5000, 24, 24, 24].into_iter().cycle().take(200).enumerate() {
        let message = Vec::from_iter((0..len).map(|at| (round * 31 + at) as u8));
        theirs.write_all(&message).unwrap();
        until(|| (socket.wake(), socket.incoming(len).unwrap().len >= len).1);
        let span = socket.incoming(len).unwrap();
        // SAFETY: the span is valid until the next call.
        assert_eq!(unsafe { std::slice::from_raw_parts(span.start, span.len) }, message);
        socket.consume(len);
        socket.wake();
        assert_eq!(socket.incoming(1).unwrap().len, 0);
        left += usize::from(is_readable(&socket.fd, Duration::ZERO));
        socket.produce(1);
        if round % 7 == 0 {
            socket.flush().unwrap();
            assert!(!is_readable(&socket.fd, Duration::ZERO));
        }
    }
    assert!(left > 0);
}

/// A queue that is the `role` end of `count` links, for each role.
fn queues(count: usize) -> [TcpQueue; 2] {
    let mut queues = [(); 2].map(|()| TcpQueue::new(Arc::default()).unwrap());
    for _ in 0..count {
        for ((queue, role), end) in queues.iter_mut().zip([Role::Initiator, Role::Target]).zip(pair()) {
            let (link, _) = queue.open(role, &[]).unwrap();
            queue.connect(link, Card::default(), non_blocking(end)).unwrap();
        }
    }
    queues
}

/// Whether few links are read on the off chance or many are watched, polls alone find everything, and so does sleep.
#[test]
fn queue_misses_nothing_and_then_sleeps() {
    static MESSAGE: [u8; 20] = [7; 20];
    for (count, unhurried) in [(1, false), (3, false), (3, true), (9, false), (9, true)] {
        let segments = [Segment { local: MESSAGE.as_ptr().expose_provenance(), remote: 0, len: MESSAGE.len() }];
        let ([mut near, mut far], mut events) = (queues(count), Events::default());
        for id in 0..2 * count {
            let work = Work { bulk: unhurried, ..work(id, Op::Send { chained: false }, &segments) };
            // SAFETY: the segment and the message outlive the queue.
            unsafe { near.post(LinkId(id % count), &[work]) }.unwrap();
            until(|| !near.poll(&mut events));
            assert!(is_readable(far.wait_fd().unwrap(), PATIENCE));
            until(|| (near.poll(&mut events), far.poll(&mut events), events.completions.len() > id).2);
            for queue in [&mut near, &mut far] {
                until(|| !queue.poll(&mut events) && queue.arm() == Sleep::UntilWoken);
                assert!(!is_readable(queue.wait_fd().unwrap(), Duration::ZERO));
            }
        }
        assert_eq!((events.completions.len(), events.broken.len()), (2 * count, 0));
        assert_eq!(events.bytes, MESSAGE.repeat(2 * count));
    }
}

/// Lent pages are read late, so nothing that tells the target of them may go out before its verdict.
#[test]
fn send_that_is_chained_late_waits_for_the_verdict() {
    static BYTES: [u8; 64 << 10] = [7; 64 << 10];
    let ([mut theirs, ours], mut events) = (pair(), Events::default());
    let mut queue = TcpQueue::new(Arc::default()).unwrap();
    let (link, _) = queue.open(Role::Initiator, &[]).unwrap();
    queue.connect(link, Card::default(), non_blocking(ours)).unwrap();
    theirs.set_nonblocking(true).unwrap();
    let (key, mut came) = (RemoteKey::default(), Vec::new());
    let segments = [BYTES.len(), 8].map(|len| [Segment { local: BYTES.as_ptr().expose_provenance(), remote: 0, len }]);
    let mut read_until = |queue: &mut TcpQueue, mut theirs: &TcpStream, len: usize| {
        until(|| {
            let moved = queue.poll(&mut events);
            // It ends by finding the socket empty.
            theirs.read_to_end(&mut came).unwrap_err();
            !moved && came.len() >= len
        });
        came.len()
    };
    let mut written = 0;
    for (op, segments) in [Op::Write, Op::Send { chained: true }].into_iter().zip(&segments) {
        // SAFETY: the segments, the key and the bytes outlive the queue's last poll.
        unsafe { queue.post(link, &[Work { remote: &key, ..work(0, op, segments) }]) }.unwrap();
        written = read_until(&mut queue, &theirs, BYTES.len());
    }
    let head = 16;
    assert_eq!(written, head + 12 + BYTES.len(), "a head, a range and the payload");
    theirs.write_all([1u64, 0].map(u64::to_le_bytes).as_flattened()).unwrap();
    assert_eq!(read_until(&mut queue, &theirs, written + 1), written + head + 8);
}

#[test]
fn short_exchanges_and_a_stream_do_not_starve_each_other() {
    static BYTES: [u8; 16 << 10] = [7; 16 << 10];
    let ([mut near, mut far], mut events) = (queues(2), Events::default());
    let segments = [BYTES.len(), 8].map(|len| [Segment { local: BYTES.as_ptr().expose_provenance(), remote: 0, len }]);
    let post = |near: &mut TcpQueue, link: usize, count: usize| {
        let sends = vec![work(0, Op::Send { chained: false }, &segments[link]); count];
        // SAFETY: the segments and the bytes outlive the queue's last poll.
        unsafe { near.post(LinkId(link), &sends) }.unwrap();
    };
    post(&mut near, 0, 1000);
    near.poll(&mut events);
    post(&mut near, 1, 1);
    let mut arrived = |near: &mut TcpQueue, link: usize| {
        near.poll(&mut events);
        far.poll(&mut events);
        events.arrivals.iter().filter(|arrival| arrival.0 == LinkId(link)).count()
    };
    until(|| arrived(&mut near, 1) == 1);
    until(|| (post(&mut near, 1, 1), arrived(&mut near, 0) == 1000).1);
}
