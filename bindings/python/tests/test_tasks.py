"""asyncio."""

import asyncio
import gc
import os

import pytest

import farside
from support import PATIENCE, SIZE, Far, Pair


def test_many_tasks_await_transfers_notifications_and_a_counter(pair: Pair) -> None:
    source, target = pair.near.register(bytes(range(250)) * 8), pair.far.register(bytearray(2000))
    remote = pair.remote(target)

    async def main() -> None:
        notes = [asyncio.create_task(pair.far.notification()) for _ in range(20)]
        counted = asyncio.ensure_future(pair.far.counter(1, 1980))
        notices = [str(n) if n < 20 else farside.Count(1) for n in range(2000)]
        await asyncio.gather(*(pair.peer.write(source, n, remote, n, 1, notices[n]) for n in range(2000)))
        await counted
        assert sorted(int(note.payload) for note in await asyncio.gather(*notes)) == list(range(20))

    asyncio.run(asyncio.wait_for(main(), PATIENCE))
    assert bytes(target) == bytes(source)


def test_a_stalled_transfer_leaves_the_loop_asleep(engine: farside.Engine, far: Far) -> None:
    (peer, remote), local = far.reach(engine), engine.alloc(SIZE)
    turns = 0

    class Counting(asyncio.SelectorEventLoop):
        def _run_once(self) -> None:
            nonlocal turns
            turns += 1
            super()._run_once()

    async def main() -> None:
        with far.frozen():
            transfer = peer.write(local, 0, remote, 0, SIZE, notify=b"echo")
            with pytest.raises(TimeoutError):
                await asyncio.wait_for(transfer, 0.5)
        assert 0 < turns < 10
        assert await transfer is None
        assert (await engine.notification()).payload == b"echo"

    with asyncio.Runner(loop_factory=Counting) as runner:
        runner.run(main())


def test_cancelled_waits_lose_no_notification_and_errors_reach_the_task(pair: Pair) -> None:
    async def main() -> None:
        for number in range(50):
            waiter = asyncio.create_task(pair.far.notification())
            await asyncio.sleep(0)
            pair.peer.notify(str(number))
            waiter.cancel()
            assert int((await pair.far.notification()).payload) == number
        asyncio.get_running_loop().call_soon(pair.far.close)
        with pytest.raises(farside.ClosedError):
            await pair.far.notification()

    asyncio.run(main())


def test_closed_loops_leave_no_descriptor(engine: farside.Engine) -> None:
    def descriptors_after(loops: int) -> int:
        for _ in range(loops):
            with pytest.raises(TimeoutError):
                asyncio.run(asyncio.wait_for(engine.notification(), 0.001))
        gc.collect()
        return len(os.listdir("/proc/self/fd"))

    assert descriptors_after(1) >= descriptors_after(20)
