"""Each call of the API reaches the engine with its arguments in the right places."""

import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import farside
from support import PATIENCE, SIZE, Far, Pair, private


def test_scattered_write_and_read_notify_after_their_data(pair: Pair, provider: str) -> None:
    source, target, back = pair.near.register(b"far side"), pair.far.alloc(16), pair.near.alloc(8)
    remote = pair.remote(target)
    assert pair.peer.write(source, [0, 4], remote, [8, 1], [3, 4], notify=b"written").wait() is None
    assert pair.heard().payload == b"written"
    assert bytes(target) == b"\0side\0\0\0far\0\0\0\0\0"
    transfer = pair.peer.read(back, [0, 4], remote, [1, 8], 4, notify="read ✓")
    transfer.wait(timeout=PATIENCE)
    assert transfer.done()
    assert bytes(back) == b"sidefar\0"
    assert pair.heard().payload.decode() == "read ✓"
    assert (pair.peer.path.provider, len(remote), remote.mapped) == (provider, 16, provider == "shm")
    assert "verbs" in pair.peer.path.passed_over
    [stats] = pair.near.stats()
    assert (stats["id"], stats["name"], stats["bytes_written"], stats["bytes_read"]) == (pair.far.id, "far", 7, 8)


def test_pages_move_in_every_region_and_a_grant_renumbers_them(pair: Pair) -> None:
    source = np.arange(3 * 8 * 4, dtype=np.uint8).reshape(3, 8, 4)
    target = np.zeros_like(source)
    mine = pair.near.pages(map(pair.near.register, source), 4)
    with pair.far.pages([pair.far.register(layer) for layer in target], 4).grant([6, 2]) as grant:
        theirs = pair.peer.granted_pages(grant.descriptor())
        assert (len(mine), len(theirs), theirs.page_bytes) == (8, 2, 4)
        pair.peer.write_pages(mine, [1, 3], theirs, [0, 1]).wait()
        assert np.array_equal(target[:, [6, 2]], source[:, [1, 3]])
        pair.peer.read_pages(mine, 7, theirs, 1).wait()
        assert np.array_equal(source[:, 7], source[:, 3])
    with pytest.raises(farside.StaleError):
        pair.peer.write_pages(mine, 0, theirs, 0).wait()
    assert not target[:, [0, 1, 3, 4, 5, 7]].any()


def test_eighty_layers_of_eighty_thousand_blocks_are_described_by_layer(pair: Pair) -> None:
    layers, blocks, rng = 80, 80_000, np.random.default_rng(11)
    source = rng.integers(1, 1 << 32, (layers, blocks), np.uint32)
    target = np.zeros_like(source)
    regions = [pair.far.register(layer) for layer in target]
    descriptors = [region.descriptor() for region in regions]
    assert sum(map(len, descriptors)) < 128 * layers
    mine = pair.near.pages(map(pair.near.register, source), 4)
    theirs = pair.peer.pages(map(pair.peer.region, descriptors), 4)
    here, there = rng.choice(blocks, (2, 2000), replace=False)
    pair.peer.write_pages(mine, here, theirs, there).wait()
    assert np.array_equal(target[:, there], source[:, here])
    assert np.count_nonzero(target) == layers * 2000


def test_extents_past_two_and_four_gibibytes(pair: Pair) -> None:
    size = (4 << 30) + 4097
    ours, theirs = (np.frombuffer(private(size), np.uint8) for _ in range(2))
    local, target = pair.near.register(ours), pair.far.register(theirs)
    remote = pair.remote(target)
    # The source stays sparse: it is marked at both ends of each extent, and once in every 64 MiB.
    marks = np.unique([*range(0, size, (64 << 20) + 1), 2 << 30, (2 << 30) + 1, size - 1])
    ours[marks] = np.arange(1, len(marks) + 1)
    pair.peer.write(local, 0, remote, 0, size, notify=b"long").wait()
    assert np.array_equal(theirs[marks], ours[marks])
    assert np.count_nonzero(theirs) == len(marks)
    theirs[marks] += 100
    pair.peer.read(local, 0, remote, 0, (2 << 30) + 1, notify=b"short").wait()
    assert np.array_equal(ours[marks] == theirs[marks], marks <= 2 << 30)
    pair.peer.write(local, size - 1, remote, (4 << 30) + 5, 1, notify=b"far").wait()
    assert theirs[(4 << 30) + 5] == len(marks)
    assert [pair.heard().payload for _ in range(3)] == [b"long", b"short", b"far"]
    assert pair.far.next_notification(0) is None


def test_a_grant_counts_from_its_start_and_ends_alone(pair: Pair) -> None:
    source, target = pair.near.register(b"abcd"), pair.far.alloc(8)
    grant = target.grant(2, 4)
    granted = pair.remote(grant)
    pair.peer.write(source, 0, granted, 1, 3).wait()
    with pytest.raises(farside.InvalidArgumentError, match="overruns"):
        pair.peer.write(source, 0, granted, 1, 4)
    grant.revoke()
    grant.revoke()
    with pytest.raises(farside.StaleError):
        pair.peer.write(source, 0, granted, 0, 4).wait()
    pair.peer.write(source, 3, pair.remote(target), 7, 1).wait()
    assert bytes(target) == b"\0\0\0abc\0d"


def test_atomics_return_the_old_value(pair: Pair) -> None:
    target = pair.far.alloc(16)
    peer, remote, words = pair.peer, pair.remote(target), np.frombuffer(target, np.uint64)
    assert peer.fetch_add(remote, 8, 5) == 0
    assert peer.fetch_add(remote, 8, -6) == 5
    assert peer.compare_swap(remote, 8, 1, 9) == 2**64 - 1
    assert peer.compare_swap(remote, 8, -1, 12) == 2**64 - 1
    steps = [("and", 6, 4), ("or", 3, 7), ("xor", 5, 2), ("max", 9, 9), ("min", 8, 8), ("swap", 1, 1), ("add", -1, 0)]
    for op, operand, result in steps:
        old = words[1]
        assert peer.start_atomic(remote, 8, op, operand, bits=32).value() == old
        assert words[1] == result
    assert peer.start_atomic(remote, 0, "compare_swap", 3, expected=0).value() == 0
    assert words[0] == 3
    with pytest.raises(farside.InvalidArgumentError, match="does not fit"):
        peer.fetch_add(remote, 0, 2**64)
    with pytest.raises(farside.InvalidArgumentError, match="compare_swap with it"):
        peer.start_atomic(remote, 0, "compare_swap", 1)


def test_immediates_counters_and_answers(pair: Pair) -> None:
    source, target = pair.near.alloc(8), pair.far.alloc(8)
    remote, counter = pair.remote(target), pair.far.counter(3, 2)
    pair.peer.write(source, 0, remote, 0, 8, notify=farside.Count(3)).wait()
    with pytest.raises(TimeoutError, match="of 2 arrivals"):
        counter.wait(0.01)
    pair.peer.notify(farside.Count(3))
    counter.wait(PATIENCE)
    assert counter.arrived == 2
    pair.peer.write(source, 0, remote, 0, 8, notify=farside.Immediate(2**32 - 1)).wait()
    note = pair.heard()
    assert (note.immediate, note.peer.name, note.peer.id) == (2**32 - 1, "near", pair.near.id)
    for payload in [b"", bytearray(b"a"), memoryview(b"abc")[::2]]:
        note.peer.notify(payload)
        answer = pair.near.next_notification(PATIENCE)
        assert (answer.payload, answer.immediate) == (bytes(payload), None)
        assert {answer.peer} == {pair.peer}
    with pytest.raises(farside.InvalidTypeError, match="Immediate"):
        pair.peer.notify(7)


def test_a_timeout_ends_the_wait_and_cancel_ends_the_transfer(engine: farside.Engine, far: Far) -> None:
    (peer, remote), local = far.reach(engine), engine.alloc(SIZE)
    with far.frozen():
        doomed = peer.read(local, 0, remote, 0, SIZE)
        doomed.cancel()
        with pytest.raises(farside.CancelledError):
            doomed.wait()
        slow = peer.write(local, 0, remote, 0, SIZE)
        for timeout in [-1, 0, 0.12]:
            start = time.monotonic()
            with pytest.raises(TimeoutError, match="still running"):
                slow.wait(timeout)
            assert time.monotonic() - start >= timeout
        assert not slow.done()
    slow.wait(float("inf"))


def test_a_dead_peer_is_named_in_errors_and_events(engine: farside.Engine, far: Far) -> None:
    (peer, remote), local = far.reach(engine), engine.alloc(SIZE)
    peer.write(local, 0, remote, 0, SIZE).wait()
    with far.frozen():
        transfer = peer.write(local, 0, remote, 0, SIZE)
        far.process.kill()
    with pytest.raises(farside.PeerLostError, match="the far one") as failure:
        transfer.wait()
    assert not failure.value.remote_untouched
    joined, lost = engine.next_peer_event(PATIENCE), engine.next_peer_event(PATIENCE)
    assert (joined.kind, joined.peer, joined.error) == ("joined", peer, None)
    assert (lost.kind, lost.peer, peer.connected) == ("lost", peer, False)
    assert isinstance(lost.error, farside.Error)


def test_threads_share_every_object(pair: Pair) -> None:
    target = pair.far.alloc(8)
    remote = pair.remote(target)
    with ThreadPoolExecutor(8) as threads:
        fetched = threads.map(lambda _: pair.peer.fetch_add(remote, 0, 1), range(400))
        assert sorted(fetched) == list(range(400))


def test_closed_objects_say_so(pair: Pair) -> None:
    region = pair.near.alloc(8)
    with ThreadPoolExecutor(1) as threads:
        waiter = threads.submit(pair.near.next_notification)
        with pair.peer:
            pass
        with pytest.raises(farside.ClosedError):
            pair.peer.notify(b"")
        pair.near.close()
        with pytest.raises(farside.ClosedError):
            waiter.result(PATIENCE)
    assert region.closed
    for call in [region.descriptor, lambda: memoryview(region), lambda: pair.near.alloc(1)]:
        with pytest.raises(farside.ClosedError):
            call()
