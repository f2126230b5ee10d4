"""What the Python and C faces cost: the batches of `farside bench`, from Rust, Python and C in turn.

It needs the wheel, NumPy, and a prefix from `cargo xtask install`. Each contender starts afresh for each figure, with
1 GiB from `alloc` on each side, cold blocks at random offsets, and a notification after each batch. A figure is the
median over the rounds of the median of five samples, each the mean over 0.1 s.
"""

import argparse
import contextlib
import itertools
import json
import statistics
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

import farside

REGION = 1 << 30
SHAPES = ["4096x256", "4096x4096", "1024x32768", "64x1048576", "1x268435456"]
FIRST_TRANSFER = """
import sys, time
start = time.perf_counter()
import farside
engine = farside.Engine(sys.argv[1] or None)
peer = engine.connect(sys.argv[2])
peer.write(engine.register(b"x"), 0, peer.region(bytes.fromhex(sys.argv[3])), 0, 1, notify=b"").wait()
print(1e3 * (time.perf_counter() - start))
"""


def output(*command: object) -> str:
    return subprocess.run([str(word) for word in command], stdout=subprocess.PIPE, text=True, check=True).stdout


def touched(engine: farside.Engine, nbytes: int) -> farside.Region:
    region = engine.alloc(nbytes)
    np.frombuffer(memoryview(region), np.uint8).fill(1)
    return region


def serve(provider: str, nbytes: str) -> None:
    """The target. Like that of `farside bench`, it reads notifications in bulk, so as to take no core."""
    engine = farside.Engine(provider)
    region = touched(engine, int(nbytes))
    print(engine.address().decode(), region.descriptor().hex(), flush=True)
    while engine.next_notification(timeout=600):
        time.sleep(0.005)
        while engine.next_notification(timeout=0):
            pass


@contextlib.contextmanager
def target(provider: str, nbytes: int = REGION) -> Iterator[list[str]]:
    """Gives the provider, address and descriptor of a new target."""
    with subprocess.Popen([sys.executable, __file__, "serve", provider, str(nbytes)], stdout=subprocess.PIPE) as child:
        try:
            assert child.stdout
            yield [provider, *child.stdout.readline().decode().split()]
        finally:
            child.kill()


def batches(provider: str, address: str, descriptor: str, op: str, count: str, nbytes: str) -> None:
    """As kv.c."""
    engine, rng, blocks, size = farside.Engine(provider), np.random.default_rng(), int(count), int(nbytes)
    peer, local = engine.connect(address), touched(engine, REGION)
    remote, move = peer.region(bytes.fromhex(descriptor)), getattr(peer, op)
    ours, theirs = (rng.permutation(REGION // size).reshape(-1, blocks) * size for _ in range(2))
    samples, turn, clock = [], 0, time.perf_counter
    for _ in range(6):
        times, end, deadline = [], 0.0, clock() + 0.1
        while end < deadline:
            here, there, turn = ours[turn].copy(), theirs[turn].copy(), (turn + 1) % len(ours)
            start = clock()
            move(local, here, remote, there, size, b"").wait()
            end = clock()
            times.append(end - start)
        samples.append(statistics.fmean(times))

    memory = np.frombuffer(memoryview(local), np.uint8).reshape(-1, size)
    pattern = rng.integers(2, 256, (blocks, 1), np.uint8)
    memory[here // size] = pattern
    peer.write(local, here, remote, there, size).wait()
    memory[here // size] = 0
    peer.read(local, here, remote, there, size).wait()
    assert (memory[here // size] == pattern).all()
    print(1e6 * statistics.median(samples[1:]))


def compare_batches(options: argparse.Namespace, kv: Path) -> None:
    for shape in options.shapes:
        blocks, size = shape.split("x")
        times: dict[str, list[float]] = {"Rust": [], "Python": [], "C": []}
        rust = f"bench --json --provider={options.provider} --op={options.op} --blocks={blocks} --size={size}".split()
        for _ in range(options.rounds):
            report = json.loads(output(options.prefix / "bin/farside", *rust, f"--region={REGION}"))
            times["Rust"].append(report["batches"][0]["us_per_batch"])
            for name, program in [("Python", [sys.executable, __file__, "batches"]), ("C", [str(kv)])]:
                with target(options.provider) as card:
                    times[name].append(float(output(*program, *card, options.op, blocks, size)))
        base = statistics.median(times["Rust"])
        for name, rounds in times.items():
            median, spread = statistics.median(rounds), f"{min(rounds):.0f} to {max(rounds):.0f}"
            print(f"{options.op} {shape:12} {name:6} {median:9.1f} us ({spread}), {median / base:.2f}x", flush=True)


def compare_calls(options: argparse.Namespace) -> None:
    rust = f"bench --json --provider={options.provider} --only=messages --region=1MiB --duration=0.2s".split()
    times: dict[str, list[float]] = {}
    zeros: dict[str, Any] = {"integers": 0, "arrays": np.zeros(1, np.int64)}

    def record(name: str, value: float) -> None:
        times.setdefault(name, []).append(value)

    with target(options.provider, 1 << 20) as card, farside.Engine(options.provider) as engine:
        peer, local = engine.connect(card[1]), engine.alloc(1 << 20)
        remote, clock = peer.region(bytes.fromhex(card[2])), time.perf_counter
        for _ in range(options.rounds):
            write = json.loads(output(options.prefix / "bin/farside", *rust))["messages"][0]
            record("write of 8 B and wait from Rust, us", write["latency_us"]["p50"])
            for kind, zero in zeros.items():
                calls = []
                for _ in range(20_000):
                    start = clock()
                    peer.write(local, zero, remote, zero, 8).wait()
                    calls.append(clock() - start)
                record(f"the same from Python with {kind}, us", 1e6 * statistics.median(calls))
            record("import to first transfer, ms", float(output(sys.executable, "-c", FIRST_TRANSFER, *card)))
            first = output(sys.executable, "-c", FIRST_TRANSFER, "", *card[1:])
            record("the same with default providers, ms", float(first))
            record("describing 80 layers of 80,000 blocks at both ends, ms", describe_layers(options.provider))
            record("longest gap in another thread's 1 ms ticks, ms", longest_gap(options.provider))
    for name, rounds in times.items():
        print(f"{name}: {statistics.median(rounds):.2f} ({min(rounds):.2f} to {max(rounds):.2f})")


def describe_layers(provider: str) -> float:
    with farside.Engine(provider) as near, farside.Engine(provider) as far:
        peer, (ours, theirs) = near.connect(far.address()), np.zeros((2, 80, 80_000, 64), np.uint8)
        start = time.perf_counter()
        regions = [far.register(layer) for layer in theirs]
        descriptors = [region.descriptor() for region in regions]
        tables = near.pages(map(near.register, ours), 64), peer.pages(map(peer.region, descriptors), 64)
        elapsed = time.perf_counter() - start
        assert len(tables[0]) == len(tables[1]) == 80_000
    return 1e3 * elapsed


def longest_gap(provider: str) -> float:
    """While a worker allocates and registers 2 GiB, connects, transfers all of it, waits and closes."""
    values = np.ones(2 << 30, np.uint8)

    def work() -> None:
        with farside.Engine(provider) as near, farside.Engine(provider) as far:
            local, region, peer = near.register(values), far.alloc(values.nbytes), near.connect(far.address())
            peer.write(local, 0, peer.region(region.descriptor()), 0, values.nbytes).wait()

    worker, ticks = threading.Thread(target=work), [time.perf_counter()]
    worker.start()
    while worker.is_alive():
        time.sleep(0.001)
        ticks.append(time.perf_counter())
    return 1e3 * max(after - before for before, after in itertools.pairwise(ticks))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("prefix", type=lambda text: Path(text).resolve())
    parser.add_argument("--provider", default="shm")
    parser.add_argument("--op", default="write", choices=["write", "read"])
    parser.add_argument("--shapes", nargs="*", default=SHAPES, choices=SHAPES, help="blocks x bytes")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--calls", action="store_true", help="time single calls and start-up, in place of batches")
    options = parser.parse_args()
    if options.calls:
        return compare_calls(options)
    with tempfile.TemporaryDirectory() as folder:
        kv, include, lib = Path(folder, "kv"), options.prefix / "include", options.prefix / "lib"
        source = Path(__file__).with_name("kv.c")
        output("cc", "-O2", source, f"-I{include}", f"-L{lib}", f"-Wl,-rpath,{lib}", "-lfarside", "-o", kv)
        compare_batches(options, kv)


if __name__ == "__main__":
    match sys.argv[1:]:
        case ["serve", *arguments]:
            serve(*arguments)
        case ["batches", *arguments]:
            batches(*arguments)
        case _:
            main()
