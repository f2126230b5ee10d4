"""What can be registered, and how long memory lives."""

import ctypes
import gc
import hashlib
import mmap
import pickle
import weakref

import numpy as np
import pytest

import farside
from support import SIZE, Far, Pair, eventually


def test_buffers_register_without_a_copy(pair: Pair) -> None:
    source = pair.near.register(b"12345678")
    for buffer in [
        bytearray(8),
        mmap.mmap(-1, 8),
        np.zeros((2, 2), np.float16),
        np.zeros((2, 2), np.int16, order="F"),
        np.zeros(1, "datetime64[s]"),
        (ctypes.c_uint32 * 2)(),
        memoryview(bytearray(12))[4:],
        pair.near.alloc(8),
    ]:
        with pair.far.register(buffer) as region:
            pair.peer.write(source, 0, pair.remote(region), 0, 8).wait()
        assert (buffer.tobytes("A") if isinstance(buffer, np.ndarray) else bytes(buffer)) == b"12345678"
    assert pair.far.register(b"").nbytes == pair.far.register(np.zeros((0, 3))).nbytes == 0


def test_a_read_only_buffer_is_only_a_source(pair: Pair) -> None:
    text = bytes(range(4))
    ours, theirs, scratch = pair.near.register(text), pair.far.register(text), pair.near.register(bytearray(b"xxxx"))
    remote = pair.remote(theirs)
    with pytest.raises(farside.InvalidArgumentError, match="read-only"):
        pair.peer.write(scratch, 0, remote, 0, 4)
    with pytest.raises(farside.InvalidArgumentError, match="read-only"):
        pair.peer.read(ours, 1, remote, 0, 3)
    pair.peer.read(scratch, 0, remote, 0, 4).wait()
    assert bytes(scratch) == text == bytes(range(4))
    assert memoryview(ours).readonly


def test_what_cannot_be_registered_says_why(engine: farside.Engine) -> None:
    for candidate, reason in [
        (np.zeros(8)[::2], "not contiguous"),
        (np.zeros(8)[::-1], "not contiguous"),
        (memoryview(bytes(8))[::2], "not contiguous"),
        (np.array([None]), "Python objects"),
        ([1, 2], "buffer protocol"),
    ]:
        with pytest.raises(farside.InvalidArgumentError, match=reason):
            engine.register(candidate)


def test_remapping_at_one_address_gives_new_bytes_and_stales_the_old_descriptor(pair: Pair) -> None:
    local, previous, addresses = pair.near.alloc(1), None, set()
    for cycle in range(1000):
        with mmap.mmap(-1, 65536 - cycle % 4096) as memory, pair.far.register(memory) as region:
            addresses.add(np.frombuffer(memory, np.uint8).ctypes.data)
            memory[-1] = cycle % 251
            remote = pair.remote(region)
            if previous is not None:
                with pytest.raises(farside.StaleError):
                    pair.peer.read(local, 0, previous, 0, 1).wait()
            pair.peer.read(local, 0, remote, len(memory) - 1, 1).wait()
            assert bytes(local)[0] == cycle % 251
            previous = remote
    assert len(addresses) < 500


@pytest.mark.parametrize("closed", ["region", "engine"])
def test_closing_lets_go_of_the_object_whatever_else_remains(engine: farside.Engine, closed: str) -> None:
    buffer = bytearray(8)
    region = engine.register(buffer)
    pages = engine.pages([region], 4)
    grants = [region.grant(0, 4), pages.grant([1])]
    assert hashlib.sha256(region).digest() == hashlib.sha256(buffer).digest()
    with pytest.raises(BufferError):
        buffer.clear()
    (region if closed == "region" else engine).close()
    buffer.clear()
    with pytest.raises(farside.ClosedError):
        pages.grant([0])
    for grant in grants:
        grant.revoke()


def test_a_transfer_holds_its_array_until_it_ends(engine: farside.Engine, far: Far) -> None:
    (peer, remote), values = far.reach(engine), np.full(SIZE, 7, np.uint8)
    alive, back = weakref.ref(values), engine.alloc(SIZE)
    with far.frozen():
        peer.write(engine.register(values), 0, remote, 0, SIZE)
        del values
        gc.collect()
        assert alive() is not None
    eventually(lambda: alive() is None)
    peer.read(back, 0, remote, 0, SIZE).wait()
    assert bytes(back) == b"\7" * SIZE


@pytest.mark.parametrize(
    "view",
    [
        memoryview,
        lambda region: np.frombuffer(region, np.uint8),
        lambda region: np.ndarray(SIZE, np.uint8, buffer=region),
        lambda region: np.ndarray(SIZE, np.uint8, buffer=memoryview(region)),
        lambda region: memoryview(pickle.PickleBuffer(region)),
    ],
)
def test_a_view_holds_the_region_and_outlives_its_close(pair: Pair, view: object) -> None:
    source, region = pair.near.register(b"ab"), pair.far.alloc(SIZE)
    values, remote = view(region), pair.remote(region)
    del region
    pair.peer.write(source, 0, remote, SIZE - 1, 1).wait()
    pair.far.close()
    with pytest.raises(farside.Error):
        pair.peer.write(source, 1, remote, SIZE - 1, 1).wait()
    values[0] = 9
    assert (values[0], values[SIZE - 1]) == (9, ord("a"))


def test_closing_unmaps_memory_that_is_no_longer_viewed(engine: farside.Engine) -> None:
    def mapped() -> bool:
        with open("/proc/self/maps") as maps:
            return any(line.startswith(f"{address:x}-") for line in maps)

    region = engine.alloc(8 * SIZE)
    address = np.frombuffer(region, np.uint8).ctypes.data
    assert mapped()
    region.close()
    assert not mapped()
