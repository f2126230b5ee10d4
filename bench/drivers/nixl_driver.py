"""NIXL on its UCX back end. UCX_TLS chooses the transports.

It is fastest without a progress thread and without UCX's handling of errors, although a dead peer then goes unnoticed.
"""

import fcntl
import os
import socket
import struct
from importlib.metadata import version
from typing import Any

import numpy as np
from harness import CONFIRMS, SERVE, Batch, Driver, Numbers, numbers, serve

SIOCGIFADDR = 0x8915
# A call from the harness costs about as much as a poll.
POLLS = range(16)
CARD = struct.Struct("2Q")
USES_TCP = "tcp" in os.environ.get("UCX_TLS", "")


class Nixl(Driver):
    # On one host, a notification that has completed is in the peer's queue.
    flags = 0 if USES_TCP else CONFIRMS

    def open(self, host: str, lanes: int, rank: int) -> str:
        os.environ.setdefault("NIXL_LOG_LEVEL", "WARN")
        if USES_TCP:
            os.environ["UCX_NET_DEVICES"] = interface(host)
        import nixl_cu12 as nixl

        sync = nixl.nixl_thread_sync_t.NIXL_THREAD_SYNC_STRICT if lanes > 1 else None
        config = nixl.nixl_agent_config(enable_prog_thread=False, backends=[], sync_mode=sync)
        self.agent = nixl.nixl_agent(f"rank {rank}", config)
        self.agent.create_backend("UCX", {"ucx_error_handling_mode": "none"})
        self.peers: dict[int, tuple[str, int, int]] = {}
        self.pages: dict[tuple[int, int], tuple[Any, Any]] = {}
        self.started: list[list[tuple[Any, str]]] = [[] for _ in range(lanes)]
        self.notified = 0
        return version("nixl-cu12")

    def enroll(self, memory: int | None, nbytes: int) -> int:
        assert memory, "NIXL allocates no memory"
        self.base, self.nbytes = memory, nbytes
        self.registration = self.agent.register_memory([(memory, nbytes, 0, "")], "DRAM")
        return memory

    def card(self) -> bytes:
        return CARD.pack(self.base, self.nbytes) + bytes(self.agent.get_agent_metadata())

    def connect(self, peer: int, card: bytes) -> None:
        name = self.agent.add_remote_agent(card[CARD.size :])
        self.peers[peer] = name, *CARD.unpack_from(card)
        # The connection is made by its first transfer. No cell has begun, so the region's bytes do not matter.
        word = (np.zeros(1, np.uint64), np.full(1, 8, np.uint64))
        local, remote = self.describe(self.base, *word), self.describe(self.peers[peer][1], *word)
        request = self.agent.initialize_xfer("READ", local, remote, name)
        self.started[0].append((request, self.agent.transfer(request)))
        self.finish(0)

    def prepare(self, size: int) -> None:
        """Describes all pages of each region in one strided entry, so that a batch is two lists of numbers."""

        def pages(agent: str, base: int, nbytes: int) -> Any:
            strided = np.array([[base, size, 0, size, nbytes // size]], np.uint64)
            return self.agent.prep_xfer_dlist(agent, strided, "DRAM")

        for peer, remote in self.peers.items():
            if size and (peer, size) not in self.pages:
                self.pages[peer, size] = pages("NIXL_INIT_AGENT", self.base, self.nbytes), pages(*remote)

    def start(self, lane: int, batch: Batch) -> None:
        peer, write, notify, count, here, there, sizes, size, our_pages, their_pages = batch
        agent, (name, base, _) = self.agent, self.peers[peer]
        operation, notice = "WRITE" if write else "READ", b"." if notify else b""
        if not count:
            if notify:
                agent.send_notif(name, notice)
            return
        if our_pages:
            local, remote = self.pages[peer, size]
            ours, theirs = numbers(our_pages, count).astype(np.int32), numbers(their_pages, count).astype(np.int32)
            request = agent.make_prepped_xfer(operation, local, ours, remote, theirs, notice)
        else:
            local = self.describe(self.base, numbers(here, count), numbers(sizes, count))
            remote = self.describe(base, numbers(there, count), numbers(sizes, count))
            request = agent.initialize_xfer(operation, local, remote, name, notice)
        self.started[lane].append((request, agent.transfer(request)))

    def describe(self, base: int, offsets: Numbers, sizes: Numbers) -> Any:
        rows = np.zeros((len(offsets), 3), np.uint64)
        rows[:, 0], rows[:, 1] = offsets + np.uint64(base), sizes
        return self.agent.get_xfer_descs(rows, "DRAM")

    def finish(self, lane: int) -> None:
        check = self.agent.check_xfer_state
        for request, state in self.started[lane]:
            while state == "PROC":
                state = check(request)
            if state != "DONE":
                raise RuntimeError(f"a transfer ended in state {state}")
            request.release()
        if not self.started[lane]:
            # A notification alone has no handle, and may be waiting for room.
            self.progress(SERVE)
        self.started[lane].clear()

    def progress(self, patience: int) -> int:
        poll = self.agent.get_new_notifs
        for _ in POLLS:
            if new := poll():
                self.notified += sum(map(len, new.values()))
                break
        return self.notified


def interface(host: str) -> str:
    """The network interface that has that address."""
    with socket.socket() as probe:
        for _, name in socket.if_nameindex():
            try:
                request = fcntl.ioctl(probe, SIOCGIFADDR, struct.pack("40s", name.encode()))
            except OSError:  # It has no address.
                continue
            if socket.inet_ntoa(request[20:24]) == host:
                return name
    raise LookupError(f"no network interface has the address {host}")


if __name__ == "__main__":
    serve(Nixl())
