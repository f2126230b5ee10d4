"""Farside through its Python package. The argument is the provider."""

import sys
import time

import numpy as np
from harness import CONFIRMS, MERGES, NAP, WATCH, Batch, Driver, numbers, serve, view

import farside


class Farside(Driver):
    flags = MERGES | CONFIRMS

    def open(self, host: str, lanes: int, rank: int) -> str:
        self.engine = farside.Engine(sys.argv[1], host)
        self.peers: dict[int, tuple[farside.Peer, farside.RemoteRegion]] = {}
        self.started: list[list[farside.Transfer]] = [[] for _ in range(lanes)]
        self.notified = 0
        return farside.__version__

    def enroll(self, memory: int | None, nbytes: int) -> int:
        self.region = self.engine.register(view(memory, nbytes)) if memory else self.engine.alloc(nbytes)
        return memory or np.frombuffer(memoryview(self.region), np.uint8).ctypes.data

    def card(self) -> bytes:
        return self.engine.address() + b" " + self.region.descriptor()

    def connect(self, peer: int, card: bytes) -> None:
        address, descriptor = card.split(b" ", 1)
        connected = self.engine.connect(address)
        self.peers[peer] = connected, connected.region(descriptor)

    def start(self, lane: int, batch: Batch) -> None:
        number, write, notify, count, here, there, sizes, size, _, _ = batch
        peer, remote = self.peers[number]
        if count:
            move, notice = peer.write if write else peer.read, b"" if notify else None
            ours, theirs = numbers(here, count), numbers(there, count)
            self.started[lane].append(move(self.region, ours, remote, theirs, size or numbers(sizes, count), notice))
        elif notify:
            self.started[lane].append(peer.start_notify(b""))

    def finish(self, lane: int) -> None:
        for transfer in self.started[lane]:
            transfer.wait()
        self.started[lane].clear()

    def fetch_add(self, number: int, offset: int) -> int:
        peer, remote = self.peers[number]
        return peer.fetch_add(remote, offset, 1)

    def progress(self, patience: int) -> int:
        if patience == WATCH:
            self.notified += self.engine.next_notification(NAP) is not None
            return self.notified
        # The engine serves the transfers. Notifications that are read in bulk take no core from them.
        time.sleep(NAP)
        while self.engine.next_notification(0):
            self.notified += 1
        return self.notified


if __name__ == "__main__":
    serve(Farside())
