"""Arguments as people have them work, and bad ones are refused with the reason."""

import array
import collections
import ctypes

import numpy as np
import pytest

import farside
from support import Pair


class OnlyDlpack:
    """A tensor from before DLPack had versions."""

    def __init__(self, values: np.ndarray) -> None:
        self.values = values

    def __dlpack__(self) -> object:
        return self.values.__dlpack__()


def gather(pair: Pair, indices: object, count: int) -> list[int]:
    source, target = pair.near.register(bytes(range(200))), pair.far.alloc(count)
    pair.peer.write(source, indices, pair.remote(target), range(count), 1).wait()
    return list(bytes(target))


def test_numbers_of_every_kind(pair: Pair) -> None:
    wanted = [100, 60, 20]
    dtypes = ["i1", "i2", "i4", "i8", "u1", "u2", "u4", "u8", ">i4", ">u8", np.longlong]
    unaligned = np.frombuffer(b"\0" + np.array(wanted).tobytes(), np.int64, offset=1)
    for indices in [
        wanted,
        tuple(wanted),
        collections.deque(wanted),
        range(100, 0, -40),
        [np.int8(index) for index in wanted],
        array.array("H", wanted),
        (ctypes.c_int32 * 3)(*wanted),
        *(np.array(wanted, dtype) for dtype in dtypes),
        np.arange(101)[100:0:-40],
        unaligned,
        OnlyDlpack(np.array([100, 0, 60, 0, 20], np.int16)[::2]),
    ]:
        assert gather(pair, indices, 3) == wanted, indices
    for single in [150, np.uint8(150), np.array(150), OnlyDlpack(np.array(150)), np.broadcast_to(150, 2)]:
        assert gather(pair, single, 2) == [150, 150]
    assert gather(pair, [], 0) == gather(pair, np.array([]), 0) == []


def test_bad_numbers_post_nothing(pair: Pair) -> None:
    source, target = pair.near.register(b"x" * 256), pair.far.alloc(256)
    mine, theirs = pair.near.pages(source, 1), pair.peer.pages(pair.remote(target), 1)
    for indices, reason in [
        (-1, "-1"),
        ([0, -1], "-1"),
        (np.array([0, -1], np.int8), "-1"),
        (np.array([0, 2**64 - 1], np.uint64), str(2**64 - 1)),
        ([0, 2**64], "too large"),
        (range(2**70), "64 bits"),
        ([0, 1, 2], "differ in length"),
        (np.zeros((2, 1), int), "ravel"),
        (np.array([0.0, 1.0]), "integer type"),
        (np.array([True, False]), "mask"),
        ([True, False], "mask"),
        ([0, 1.5], "integer, not float"),
        (None, "not NoneType"),
        ("01", "not str"),
        ({0, 1}, "not set"),
    ]:
        with pytest.raises(farside.InvalidArgumentError, match=reason):
            pair.peer.write_pages(mine, indices, theirs, [0, 1], notify=b"never")
    pair.peer.notify(b"first")
    assert pair.heard().payload == b"first"
    assert not any(bytes(target))


def test_indices_may_change_once_the_call_returns(pair: Pair) -> None:
    values = np.arange(1 << 18, dtype=np.uint32)
    source, target, offsets = pair.near.register(values), pair.far.alloc(values.nbytes), values[::-1] * 4
    transfer = pair.peer.write(source, offsets, pair.remote(target), range(0, values.nbytes, 4), 4)
    offsets[:] = 0
    transfer.wait()
    assert np.array_equal(np.frombuffer(target, np.uint32), values[::-1])


def test_settings_are_checked() -> None:
    settings = {"spin": 0, "contexts": 1, "selection": "Round-Robin", "copy_threads": 0, "links": 2}
    with farside.Engine(" TCP", "127.0.0.1", 5, name="é", queue_depth=4, max_message=4096, **settings) as engine:
        assert engine.name == "é"
        assert engine.connect(engine.address().decode()).path.provider == "tcp"
        for call, reason in [
            (lambda: farside.Engine(["tpc"]), "choose from"),
            (lambda: farside.Engine(7), "provider's name"),
            (lambda: farside.Engine(timeout=-1), "timeout"),
            (lambda: farside.Engine(contexts=0), "contexts"),
            (lambda: farside.Engine(selection="any"), "round_robin"),
            (lambda: engine.alloc(-1), "negative"),
            (lambda: engine.alloc(1e6), "integer, not float"),
            (lambda: engine.connect(b"localhost:80"), "address"),
            (lambda: engine.next_notification(float("nan")), "NaN"),
            (lambda: engine.pages([b"x"], 1), "engine.register.*not bytes"),
            (lambda: engine.connect(engine.address()).write(b"x", 0, b"", 0, 1), "engine.register"),
            (lambda: farside.Engine(listen=("localhost", 1)), "not tuple"),
            (lambda: engine.connect(engine.address()).notify(np.int64(7)), "Immediate"),
            (lambda: farside.Immediate(2**32), "too large"),
        ]:
            with pytest.raises(farside.InvalidArgumentError, match=reason):
                call()
        with pytest.raises(farside.ResourceError):
            engine.alloc(1 << 60)


def test_dlpack_tensors_register_in_place(pair: Pair) -> None:
    values = np.zeros((3, 1, 4), np.int16)
    source, target = pair.near.register(np.arange(8, dtype=np.int16)), pair.far.register(OnlyDlpack(values[1:]))
    pair.peer.write(source, 0, pair.remote(target), 0, target.nbytes).wait()
    assert values.ravel().tolist() == [0, 0, 0, 0, *range(8)]
    with pytest.raises(farside.InvalidArgumentError, match="not contiguous"):
        pair.far.register(OnlyDlpack(values[:, :, :2]))
