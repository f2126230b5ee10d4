"""Forking, as data loaders and `multiprocessing` do."""

from support import run

PROGRAM = """
    import asyncio, os, signal, sys, threading, warnings
    import numpy as np
    import farside
    from support import PATIENCE, SIZE

    warnings.simplefilter("ignore", DeprecationWarning)
    provider = sys.argv[1]
    near, far = farside.Engine(provider), farside.Engine(provider)
    peer, source, constant = near.connect(far.address()), np.zeros(SIZE, np.uint8), np.full(SIZE, 5, np.uint8)
    local, kept = near.register(source), near.register(constant)
    targets = [far.alloc(SIZE), far.register(bytearray(SIZE))]
    remotes, views = [peer.region(t.descriptor()) for t in targets], [np.frombuffer(t, np.uint8) for t in targets]
    grant, counter = targets[0].grant(0, 8), far.counter(1, 1)
    stopping, rounds = threading.Event(), 0

    def traffic():
        global rounds
        while not stopping.is_set() or rounds < 10:
            source[:] = rounds % 251
            for remote, view in zip(remotes, views):
                peer.write(local, 0, remote, 0, SIZE, notify=b"").wait()
                assert far.next_notification(PATIENCE) and (view == rounds % 251).all()
            rounds += 1

    def exits_at_once():
        pass

    def reads_a_buffer():
        assert (constant == 5).all() and views[0].max() < 251

    def uses_what_it_inherited():
        for call in [
            lambda: peer.write(local, 0, remotes[0], 0, 8),
            lambda: peer.region(b""),
            lambda: near.alloc(8),
            lambda: near.connect(far.address()),
            far.next_notification,
            lambda: asyncio.run(far.notification()),
            counter.wait,
            pending.wait,
            grant.revoke,
            targets[0].close,
            near.stats,
            near.address,
            kept.descriptor,
            grant.descriptor,
            near.close,
        ]:
            try:
                call()
            except farside.ClosedError as error:
                assert "fork" in str(error), error
            else:
                raise AssertionError(call)

    def opens_its_own():
        with farside.Engine(provider) as engine:
            other, region = engine.connect(address), engine.alloc(SIZE)
            other.read(region, 0, other.region(descriptor), 0, SIZE).wait()
            assert bytes(region) == constant.tobytes()

    address, descriptor = near.address(), kept.descriptor()
    spare = far.register(bytearray(SIZE))
    thread = threading.Thread(target=traffic)
    thread.start()
    for child in 3 * [exits_at_once, reads_a_buffer, uses_what_it_inherited, opens_its_own]:
        pending = peer.write(kept, 0, peer.region(spare.descriptor()), 0, SIZE)
        if (pid := os.fork()) == 0:
            signal.alarm(PATIENCE // 2)
            with near, peer, kept, grant:
                child()
                sys.exit()
        assert os.waitpid(pid, 0)[1] == 0, child
        pending.wait()
    stopping.set()
    thread.join()
    peer.write(kept, 0, peer.region(grant.descriptor()), 0, 8).wait()
    assert (views[0][:8] == 5).all()
"""


def test_children_leave_the_parents_transfers_alone(provider: str) -> None:
    result = run(PROGRAM, provider)
    assert (result.returncode, result.stderr) == (0, "")
