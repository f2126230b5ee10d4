//! Puts from lanes on the host, through the software NIC, to another process. One thread posts waves, and then waits.

use super::{
    contest::{Bench, Contender, Figure, repeat, timed},
    engine, random_bytes,
    target::{Target, offer},
};
use anyhow::{Result, ensure};
use farside::{
    Peer, Region, RemoteRegion,
    device::{Lanes, Op, Queues, Request, Settings, Vendor},
};
use std::time::Duration;

const HEAP: usize = 1 << 20;
const WORDS: usize = HEAP / 8;

pub fn run(bench: &mut Bench<'_>) -> Result<()> {
    let turn = bench.options.turn;
    for path in ["alloc", "tcp"] {
        let (_target, (address, descriptor)) = Target::Heap { path: path.into() }.start::<(String, Vec<u8>)>()?;
        let (engine, bytes) = (engine(path)?, random_bytes(HEAP));
        let (peer, heap, copy) = (engine.connect(address)?, engine.alloc(HEAP)?, engine.alloc(HEAP)?);
        heap.write(0, &bytes)?;
        let link = Link { remote: peer.region(descriptor)?, peer, copy, bytes };
        for format in Vendor::ALL.into_iter().filter(|format| path == "alloc" || *format == Vendor::Mlx5) {
            let queues = Queues::new(&heap, [(&link.peer, &link.remote)], &Settings { format, ..Settings::default() })?;
            let (lanes, widths): (_, &[usize]) =
                (queues.lanes(), if format == Vendor::Mlx5 { &[64, 32, 1] } else { &[32] });
            for &width in widths {
                for (inline, kind) in [(true, "inline"), (false, "from the heap")] {
                    let figure = Figure::time(format!("{format}, 8-byte put {kind}, in waves of {width}"));
                    let puts = Contender::farside(|| Ok([link.put(&lanes, width, inline, turn)?]));
                    bench.contest(path, &[figure], [puts])?;
                }
            }
            let fetch = || lanes.fetch(1, &[Request { rank: 0, remote: 0, op: Op::Add(1) }], &mut [0], None);
            bench.time(path, &format!("{format}, fetch-add"), fetch)?;
            queues.close()?;
        }
    }
    Ok(())
}

pub fn target(path: &str) -> Result<()> {
    let engine = engine(path)?;
    let heap = engine.alloc(HEAP)?;
    offer(&(engine.address(), heap.descriptor()))
}

struct Link {
    peer: Peer,
    remote: RemoteRegion,
    /// Of the remote heap.
    copy: Region,
    /// What our heap holds.
    bytes: Vec<u8>,
}

impl Link {
    /// Puts words to the same offset, in an order where no two in a row are neighbours. Returns the time of one.
    fn put(&self, lanes: &Lanes, width: usize, inline: bool, turn: Duration) -> Result<f64> {
        self.copy.write(0, &vec![0; HEAP])?;
        self.peer.write(&self.copy, 0, &self.remote, 0, HEAP, None)?.wait()?;
        let (mut wave, mut word) = (vec![Request { rank: 0, remote: 0, op: Op::Add(0) }; width], 0);
        let mut put = vec![false; WORDS];
        let post = || {
            for request in &mut wave {
                word = (word + 4099) % WORDS;
                let at = 8 * word;
                let op =
                    if inline { Op::Inline(&self.bytes[at..at + 8]) } else { Op::Put { local: at as u64, len: 8 } };
                (*request, put[word]) = (Request { rank: 0, remote: at as u64, op }, true);
            }
            lanes.post(u64::MAX >> (64 - width), &wave)
        };
        let (waves, micros) = timed(|| repeat(turn, post).and_then(|waves| lanes.quiet(None).map(|()| waves)))?;
        self.peer.read(&self.copy, 0, &self.remote, 0, HEAP, None)?.wait()?;
        let arrived = self.copy.to_vec(0, HEAP)?;
        let is_right = |word: usize| !put[word] || arrived[8 * word..][..8] == self.bytes[8 * word..][..8];
        ensure!((0..WORDS).all(is_right), "the wrong bytes arrived");
        Ok(micros / waves / width as f64)
    }
}
