//! The states that only make short exchanges faster, on real sockets.

use crate::{queue::TcpQueue, socket::Socket};
use farside_verbs_core::{Card, Events, LinkId, Op, Queue, Role, Segment, Sleep, Work};
use farside_wire::stream::Stream;
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use std::{
    io::Write,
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
            let (op, remote, bytes) = (Op::Send { chained: false }, std::ptr::null(), MESSAGE.len());
            let (signalled, bulk, staged, segments) = (true, unhurried, false, &segments[..]);
            let work = Work { id: id as u64, op, signalled, bulk, staged, local_key: 0, remote, segments, bytes };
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
