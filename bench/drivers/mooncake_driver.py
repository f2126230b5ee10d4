"""Mooncake's Transfer Engine over TCP, with no metadata server.

Only its blocking calls can notify, so batches wait for `finish`, and several run on a thread each.
"""

import ctypes
import json
import os
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from importlib.metadata import version
from typing import Any

import numpy as np
from harness import CONFIRMS, NAP, SERVE, Batch, Driver, numbers, serve

SETTINGS = {
    "MC_LOG_LEVEL": "ERROR",
    "GLOG_minloglevel": "2",
    "MC_TCP_SLICE_SIZE": str(4 << 20),
    # With the default queue, a batch of 4096 blocks fails.
    "MC_TCP_MAX_QUEUED_TRANSFERS_PER_PEER": "65535",
}
# The entries in one call, so that those of all threads fit in that queue.
CALL, THREADS = 4096, 8


class Mooncake(Driver):
    flags = CONFIRMS

    def open(self, host: str, lanes: int, rank: int) -> str:
        os.environ.update(SETTINGS | {"MC_TCP_BIND_ADDRESS": host} | dict(os.environ))
        from mooncake import engine

        self.opcodes = engine.TransferOpcode.Read, engine.TransferOpcode.Write
        self.notice = engine.TransferNotify(str(rank), ".")
        self.engine = engine.TransferEngine()
        with silenced():  # It logs an error even when all is well.
            check(self.engine.initialize(host, "P2PHANDSHAKE", "tcp", ""))
        self.name = f"{host}:{self.engine.get_rpc_port()}"
        # A notification cannot travel alone, so it follows a write of this word.
        self.word = ctypes.c_uint64()
        check(self.engine.register_memory(ctypes.addressof(self.word), 8))
        self.peers: dict[int, tuple[str, int, int]] = {}
        self.started: list[list[Batch]] = [[] for _ in range(lanes)]
        self.pool, self.notified = ThreadPoolExecutor(THREADS), 0
        return version("mooncake-transfer-engine-non-cuda")

    def enroll(self, memory: int | None, nbytes: int) -> int:
        assert memory, "Mooncake's own buffers are no faster over TCP"
        self.base = memory
        check(self.engine.register_memory(memory, nbytes))
        return memory

    def card(self) -> bytes:
        return json.dumps([self.name, self.base, ctypes.addressof(self.word)]).encode()

    def connect(self, peer: int, card: bytes) -> None:
        self.peers[peer] = json.loads(card)
        self.write_word(peer, None)

    def start(self, lane: int, batch: Batch) -> None:
        self.started[lane].append(batch)

    def finish(self, lane: int) -> None:
        started = self.started[lane]
        list((self.pool.map if len(started) > 1 else map)(self.transfer, started))
        started.clear()

    def transfer(self, batch: Batch) -> None:
        (name, base, _), count = self.peers[batch.peer], batch.entries
        if not count and batch.notify:
            self.write_word(batch.peer, self.notice)
        for first in range(0, count, CALL):
            ours, theirs, sizes = (
                (numbers(address, count)[first : first + CALL] + np.uint64(addend)).tolist()
                for address, addend in ((batch.local, self.base), (batch.remote, base), (batch.sizes, 0))
            )
            notice = self.notice if batch.notify and first + CALL >= count else None
            check(self.engine.batch_transfer_sync(name, ours, theirs, sizes, self.opcodes[bool(batch.write)], notice))

    def write_word(self, peer: int, notice: Any) -> None:
        name, _, word = self.peers[peer]
        check(self.engine.transfer_sync(name, ctypes.addressof(self.word), word, 8, self.opcodes[1], notice))

    def progress(self, patience: int) -> int:
        # Its own threads move the data. It has no call that waits for a notification.
        time.sleep(NAP) if patience == SERVE else os.sched_yield()
        self.notified += len(self.engine.get_notifies())
        return self.notified


@contextmanager
def silenced() -> Iterator[None]:
    with open(os.dup(2), "wb") as stderr, open(os.devnull, "wb") as nowhere:
        os.dup2(nowhere.fileno(), 2)
        try:
            yield
        finally:
            os.dup2(stderr.fileno(), 2)


def check(status: int) -> None:
    if status:
        raise RuntimeError(f"Mooncake returned {status}")


if __name__ == "__main__":
    serve(Mooncake())
