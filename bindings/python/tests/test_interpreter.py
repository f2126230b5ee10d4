"""Living in an interpreter: the GIL, signals, logging and exit."""

import logging
import signal
import sys
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

import pytest

import farside
from support import PATIENCE, SIZE, Far, Pair, eventually, run


def blocking_calls(engine: farside.Engine, far: Far) -> dict[str, Callable[[], object]]:
    """Calls that return only when `far` runs, or never."""
    (peer, remote), local = far.reach(engine), engine.alloc(SIZE)
    while engine.next_peer_event(0):
        pass
    return {
        "wait": lambda: peer.write(local, 0, remote, 0, SIZE).wait(),
        "notify": lambda: peer.notify(b"hello"),
        "fetch_add": lambda: peer.fetch_add(remote, 0, 1),
        "connect": lambda: farside.Engine([far.provider]).connect(far.address),
        "next_notification": engine.next_notification,
        "next_peer_event": engine.next_peer_event,
        "counter": engine.counter(1, 1).wait,
    }


def test_ctrl_c_from_another_thread_interrupts_every_wait(engine: farside.Engine, far: Far) -> None:
    calls = blocking_calls(engine, far)
    with far.frozen():
        for call in calls.values():
            with pytest.raises(KeyboardInterrupt):
                threading.Timer(0.1, signal.raise_signal, [signal.SIGINT]).start()
                call()
    calls["wait"]()
    assert engine.next_notification(PATIENCE).payload == b"hello"


def test_ctrl_c_ends_a_submit_that_waits_for_room(far: Far) -> None:
    with farside.Engine([far.provider], max_operations=1) as engine:
        peer, _ = far.reach(engine)
        with far.frozen():
            first = peer.start_notify(b"first")
            with pytest.raises(KeyboardInterrupt):
                threading.Timer(0.1, signal.raise_signal, [signal.SIGINT]).start()
                peer.start_notify(b"never")
            assert not first.done()
        peer.notify(b"last")
        assert [engine.next_notification(PATIENCE).payload for _ in range(2)] == [b"first", b"last"]


def test_ctrl_c_loses_no_notification(pair: Pair) -> None:
    def interrupt_and_notify() -> None:
        signal.raise_signal(signal.SIGINT)
        pair.peer.notify(b"kept")

    pair.peer.notify(b"first")
    assert pair.heard().payload == b"first"
    with pytest.raises(KeyboardInterrupt):
        threading.Timer(0.11, interrupt_and_notify).start()
        pair.far.next_notification()
    assert pair.heard().payload == b"kept"


def test_long_calls_let_other_threads_run(engine: farside.Engine) -> None:
    ticks, running = 0, True

    def tick() -> None:
        nonlocal ticks
        while running:
            ticks += 1
            threading.Event().wait(0.0002)

    def yields(call: Callable[[], object]) -> bool:
        before = ticks
        call()
        return ticks > before

    peer, region = engine.connect(engine.address()), engine.alloc(64 * SIZE)
    remote, pages = peer.region(region.descriptor()), engine.pages(region, 64)
    interval = sys.getswitchinterval()
    # Now only a call that gives the GIL up lets the other thread tick.
    sys.setswitchinterval(1000)
    with ThreadPoolExecutor(1) as threads:
        threads.submit(tick)
        try:
            for call in [
                lambda: engine.alloc(64 * SIZE),
                lambda: peer.write(region, range(0, SIZE, 2), remote, range(SIZE, 2 * SIZE, 2), 1),
                lambda: pages.grant(range(SIZE)),
                lambda: farside.Engine(["tcp"]),
            ]:
                assert any(yields(call) for _ in range(200))
        finally:
            running = False
            sys.setswitchinterval(interval)


def test_logs_of_callers_and_of_engine_threads_reach_logging(pair: Pair, caplog: pytest.LogCaptureFixture) -> None:
    caplog.set_level(logging.INFO, "farside")
    with farside.Engine(name="100%s") as other:
        pair.near.connect(other.address())
        assert any(r.levelno == logging.INFO and r.getMessage().startswith("connected") for r in caplog.records)
        secret = other.address().decode()
    eventually(lambda: any(text.startswith("disconnected") and "100%s" in text for text in caplog.messages))
    assert secret not in caplog.text


def test_exit_while_a_daemon_thread_is_in_python_code_that_farside_called() -> None:
    result = run("""
        import threading, time, farside
        inside = threading.Event()

        class Slow:
            def __dlpack__(self, **keywords):
                inside.set()
                while True:
                    time.sleep(0.001)

        class Lingering:
            def __del__(self, sleep=time.sleep):
                sleep(0.2)

        threading.Thread(target=farside.Engine("tcp").register, args=[Slow()], daemon=True).start()
        inside.wait()
        cycle = [Lingering()]
        cycle.append(cycle)
        del cycle
    """)
    assert (result.returncode, result.stderr) == (0, "")


def test_exit_with_transfers_pending_and_threads_waiting(far: Far) -> None:
    program = """
        import logging, os, signal, sys, threading, farside
        from support import SIZE
        logging.basicConfig(level=logging.DEBUG, stream=sys.stdout)
        engine = farside.Engine(timeout=1000)
        peer = engine.connect(sys.argv[1])
        remote, view = peer.region(bytes.fromhex(sys.argv[2])), memoryview(engine.alloc(SIZE))
        os.kill(int(sys.argv[3]), signal.SIGSTOP)
        transfers = [peer.read(engine.register(bytearray(SIZE)), 0, remote, 0, SIZE) for _ in range(64)]

        def churn():
            while True:
                engine.next_notification(0.0001)
                with farside.Engine(["tcp"]) as other:
                    engine.connect(other.address())

        for call in [transfers[-1].wait, engine.next_notification, churn]:
            threading.Thread(target=call, daemon=True).start()
        engine.next_notification(0.1)
    """
    result = run(program, far.address.decode(), far.descriptor.hex(), str(far.process.pid))
    assert (result.returncode, result.stderr) == (0, "")
