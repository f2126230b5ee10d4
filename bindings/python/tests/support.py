"""What the tests share. Run as a program, it is the other process of `Far`."""

import contextlib
import mmap
import os
import signal
import subprocess
import sys
import textwrap
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import farside

PATIENCE = 60
SIZE = 1 << 20


@dataclass
class Pair:
    near: farside.Engine
    far: farside.Engine
    peer: farside.Peer

    def remote(self, owner: farside.Region | farside.Grant) -> farside.RemoteRegion:
        return self.peer.region(owner.descriptor())

    def heard(self) -> farside.Notification:
        note = self.far.next_notification(PATIENCE)
        assert note is not None
        return note


class Far:
    """An engine in another process, with `SIZE` bytes that only that process writes. It echoes notifications."""

    def __init__(self, provider: str) -> None:
        self.provider = provider
        self.process = subprocess.Popen([sys.executable, __file__, provider], stdout=subprocess.PIPE)
        address, descriptor = self.process.stdout.readline().split()
        self.address, self.descriptor = address, bytes.fromhex(descriptor.decode())

    def reach(self, engine: farside.Engine) -> tuple[farside.Peer, farside.RemoteRegion]:
        peer = engine.connect(self.address)
        return peer, peer.region(self.descriptor)

    @contextlib.contextmanager
    def frozen(self) -> Iterator[None]:
        self.process.send_signal(signal.SIGSTOP)
        os.waitid(os.P_PID, self.process.pid, os.WSTOPPED)
        try:
            yield
        finally:
            self.process.send_signal(signal.SIGCONT)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.process.kill()
        self.process.communicate()


def eventually(holds: Callable[[], object]) -> None:
    deadline = time.monotonic() + PATIENCE
    while not holds():
        assert time.monotonic() < deadline
        time.sleep(0.005)


def run(program: str, *arguments: str) -> subprocess.CompletedProcess[str]:
    """Runs a program that may import this module."""
    command = [sys.executable, "-c", textwrap.dedent(program), *arguments]
    return subprocess.run(command, cwd=Path(__file__).parent, capture_output=True, text=True, timeout=PATIENCE)


def private(nbytes: int) -> mmap.mmap:
    """Zeroed memory that takes no room until it is written."""
    memory = mmap.mmap(-1, nbytes, flags=mmap.MAP_PRIVATE)
    with contextlib.suppress(OSError):
        memory.madvise(mmap.MADV_HUGEPAGE)
    return memory


if __name__ == "__main__":
    engine = farside.Engine([sys.argv[1]], name="the far one")
    region = engine.register(bytearray(SIZE))
    print(engine.address().decode(), region.descriptor().hex(), flush=True)
    while note := engine.next_notification(2 * PATIENCE):
        with contextlib.suppress(farside.Error):
            note.peer.notify(note.payload)
