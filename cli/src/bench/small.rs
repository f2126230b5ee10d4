//! Times the operations that move next to nothing: 8-byte transfers, atomics, notifications and grants.

use super::{
    link::{Buffers, Link},
    machine,
    options::Memory,
    protocol::{Request, TICK},
    report::{GrantRow, MessageRow, Row},
    timing::{self, Latencies},
    workload::{Blocks, Shape, Workload},
};
use anyhow::{Result, ensure};
use farside::{Atomic, Engine, Notify, Transfer};
use serde::Serialize;
use std::{
    fmt,
    time::{Duration, Instant},
};

/// Operations in flight while their rate is measured.
pub const WINDOW: usize = 64;
pub const PAGE: usize = 4096;
const WORD: usize = 8;

#[derive(Clone, Copy, PartialEq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Message {
    Write,
    Read,
    FetchAdd,
    Notification,
}

impl Message {
    pub const ALL: [Self; 4] = [Self::Write, Self::Read, Self::FetchAdd, Self::Notification];
}

impl fmt::Display for Message {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Write => "write 8 B",
            Self::Read => "read 8 B",
            Self::FetchAdd => "fetch-add",
            Self::Notification => "notification",
        })
    }
}

/// The latency of `message` alone, and then its rate.
pub fn message(link: &Link, buffers: &Buffers, message: Message, duration: Duration) -> Result<Row> {
    let (peer, Buffers { local, remote, .. }) = (&link.peer, buffers);
    // Word 0 of the target is the one under test. It starts as `before`; our word 0 starts as something else.
    let (before, ours) = (fastrand::u64(..), fastrand::u64(..));
    local.write(0, [ours, before].map(u64::to_ne_bytes).as_flattened())?;
    peer.write(local, WORD, remote, 0, WORD, Notify::None)?.wait()?;
    let start = || match message {
        Message::Write => peer.write(local, 0, remote, 0, WORD, Notify::None),
        Message::Read => peer.read(local, 0, remote, 0, WORD, Notify::None),
        Message::FetchAdd => peer.start_atomic(remote, 0, Atomic::add(1)),
        Message::Notification => peer.start_notify(TICK),
    };

    // Only the target knows when a notification is in its hands, so it answers each, and the time is halved.
    let echoed = message == Message::Notification;
    let one = || if echoed { link.ask(&Request::Ping) } else { Ok(start()?.wait()?) };
    let mut latencies = Latencies::new();
    timing::median(duration / 2, |deadline, _| latencies.add(timing::until(deadline, || timing::timed(one))?))?;

    let (mut streamed, mut window) = (0, Vec::<Transfer>::with_capacity(WINDOW));
    let per_s = timing::median(duration / 2, |deadline, _| {
        let since = Instant::now();
        let mut burst = || {
            (0..WINDOW).try_for_each(|_| start().map(|transfer| window.push(transfer)))?;
            Ok(window.drain(..).try_for_each(|transfer| transfer.wait())?)
        };
        let count = timing::until(deadline, || timing::timed(&mut burst))?.len() * WINDOW;
        streamed += count as u64;
        Ok(count as f64 / since.elapsed().as_secs_f64())
    })?;

    link.tally(if echoed { streamed } else { 0 })?;
    peer.read(local, WORD, remote, 0, WORD, Notify::None)?.wait()?;
    let wanted = match message {
        Message::Write => [ours, ours],
        Message::Read => [before, before],
        Message::FetchAdd => [ours, before.wrapping_add(latencies.count() + streamed)],
        Message::Notification => [ours, before],
    };
    let right = local.to_vec(0, 2 * WORD)? == wanted.map(u64::to_ne_bytes).as_flattened();
    ensure!(right, "verifying {message} failed: a word holds the wrong value");
    let latency_us = latencies.percentiles(if echoed { 2 } else { 1 });
    Ok(Row::Message(MessageRow { op: message, memory: buffers.memory, latency_us, per_s }))
}

/// What the owner pays to make a grant over scattered pages, describe it and revoke it.
pub fn grants(engine: &Engine, region: usize, duration: Duration) -> Result<Vec<Row>> {
    let memory = machine::touched_region(engine, Memory::User, region)?;
    let table = engine.pages([&memory], PAGE)?;
    let measure = |pages: usize| {
        let mut blocks = Blocks::new(Workload { shape: Shape { blocks: pages, block_bytes: PAGE, run: 1 }, region });
        let mut one = || {
            let indices = blocks.draw(fastrand::u64(..)).indices();
            timing::timed(|| {
                let grant = table.grant(&indices)?;
                std::hint::black_box(grant.descriptor());
                Ok(grant.revoke()?)
            })
        };
        let mut latencies = Latencies::new();
        let seconds = timing::median(duration / 2, |deadline, _| latencies.add(timing::until(deadline, &mut one)?))?;
        Ok(Row::Grant(GrantRow { pages, us_per_grant: seconds * 1e6, latency_us: latencies.percentiles(1) }))
    };
    [1, 64, 4096].into_iter().filter(|&pages| pages <= table.count()).map(measure).collect()
}
