//! Striping and failover over two rate-limited cables to a second network namespace.

use super::{
    contest::{Bench, Contender, Figure, timed},
    random_bytes,
};
use crate::results::Role;
use anyhow::{Context, Result, ensure};
use farside::{Engine, Peer, Region, Route};
use std::{
    process::Command,
    thread,
    time::{Duration, Instant},
};

const LEN: usize = 32 << 20;
const PATIENCE: Duration = Duration::from_secs(30);

pub fn run(bench: &mut Bench<'_>) -> Result<()> {
    let (far, near) = (thread::spawn(far_engine).join().expect("it does not panic")?, engine()?);
    let ends = Ends { source: near.register(random_bytes(LEN))?, sink: far.alloc(LEN)? };
    let by = |rail: &str| anyhow::Ok(near.connect_by(far.address(), &[rail.parse::<Route>()?])?);
    let (first, second, both) = (by("rail0")?, by("rail1")?, near.connect(far.address())?);
    for [a, b] in [[2000, 2000], [3000, 1000], [500, 4000]] {
        limit([a, b])?;
        let sum = || Ok([1.0 / (1.0 / ends.write(&first, LEN)? + 1.0 / ends.write(&second, LEN)?)]);
        let contenders = [
            Contender::farside(|| Ok([ends.write(&both, LEN)?])),
            Contender::new("the sum of each rail alone", Role::Limit, sum),
        ];
        bench.contest("veth", &[Figure::time(format!("write 32 MiB at {a} and {b} Mbit/s"))], contenders)?;
    }
    limit([2000, 2000])?;
    let figures = ["longest write of 4 MiB when a cable goes down", "until a mended cable is used"].map(Figure::time);
    let mut rails = ["rail0", "rail1"].into_iter().cycle();
    bench.contest("veth", &figures, [Contender::farside(|| ends.cut(&both, rails.next().expect("it is a cycle")))])
}

struct Ends {
    source: Region,
    sink: Region,
}

impl Ends {
    /// The time of one verified write of `len` bytes.
    fn write(&self, peer: &Peer, len: usize) -> Result<f64> {
        let remote = peer.region(self.sink.descriptor())?;
        self.sink.write(0, &vec![0; len])?;
        let ((), micros) = timed(|| peer.write(&self.source, 0, &remote, 0, len, None)?.wait())?;
        ensure!(self.sink.to_vec(0, len)? == self.source.to_vec(0, len)?, "the wrong bytes arrived");
        Ok(micros)
    }

    /// Takes `rail` down and up under a stream of writes. Returns the longest of them, and the time to recover.
    fn cut(&self, peer: &Peer, rail: &'static str) -> Result<[f64; 2]> {
        let index = peer.path().rails.iter().position(|path| path.device == rail).context("no such rail")?;
        let cutter = thread::spawn(move || {
            thread::sleep(Duration::from_millis(50));
            shell(&format!("ip link set {rail} down"))
        });
        let (mut longest, start) = (0f64, Instant::now());
        while !cutter.is_finished() || peer.path().rails[index].up {
            ensure!(start.elapsed() < PATIENCE, "the cut was not noticed");
            longest = longest.max(self.write(peer, 4 << 20)?);
        }
        cutter.join().expect("it does not panic")?;
        shell(&format!("ip link set {rail} up"))?;
        let (mended, before) = (Instant::now(), peer.path().rails[index].bytes);
        while peer.path().rails[index].bytes == before {
            ensure!(mended.elapsed() < PATIENCE, "the rail was not taken back");
            self.write(peer, 4 << 20)?;
        }
        Ok([longest, mended.elapsed().as_secs_f64() * 1e6])
    }
}

fn engine() -> Result<Engine> {
    Ok(Engine::builder().providers(["tcp"]).listen("0.0.0.0").open()?)
}

/// Moves this thread to a second host, which the cables `rail0` and `rail1` lead to. The engine's threads stay there.
fn far_engine() -> Result<Engine> {
    // SAFETY: only the network is unshared, so descriptors stay common to all threads.
    unsafe { rustix::thread::unshare_unsafe(rustix::thread::UnshareFlags::NEWNET)? };
    let near = format!("nsenter --net=/proc/{}/ns/net", std::process::id());
    for rail in 0..2 {
        shell(&format!("ip link add rail{rail} type veth peer name rail{rail} netns {}", std::process::id()))?;
        for (at, host) in [(&*near, 1), ("", 2)] {
            shell(&format!(
                "{at} ip address add 10.0.{rail}.{host}/24 dev rail{rail}; {at} ip link set rail{rail} up"
            ))?;
        }
    }
    engine()
}

fn limit(megabits: [u32; 2]) -> Result<()> {
    let set = |(rail, rate)| {
        shell(&format!("tc qdisc replace dev rail{rail} root tbf rate {rate}mbit burst 256k latency 20ms"))
    };
    megabits.into_iter().enumerate().try_for_each(set)
}

fn shell(script: &str) -> Result<()> {
    ensure!(Command::new("sh").args(["-ec", script]).status()?.success(), "`{script}` failed");
    Ok(())
}
