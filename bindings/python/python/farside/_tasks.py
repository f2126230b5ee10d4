"""Waiting in asyncio. Each event loop watches one descriptor, which engines ring when a wait may be over."""

import asyncio
import itertools
import weakref
from typing import Protocol, TypeVar

from ._native import Bell, Waker

T = TypeVar("T")
T_co = TypeVar("T_co", covariant=True)


class Source(Protocol[T_co]):
    """A transfer, a counter, or an engine with its notifications."""

    def _poll(self, waker: Waker) -> T_co | None: ...


class Watcher:
    """The tasks of one loop that wait for engines. The loop holds it, as a reader, until it closes."""

    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        self.bell = Bell()
        self.tokens = itertools.count()
        self.sleeping: dict[int, asyncio.Future[None]] = {}
        # A source remembers each waker until it next wakes, so fresh ones for cancelled waits would pile up there.
        self.spare: list[Waker] = []
        loop.add_reader(self.bell.fileno(), self.wake)

    def wake(self) -> None:
        for token in self.bell.take():
            future = self.sleeping.get(token)
            if future is not None and not future.done():
                future.set_result(None)


_watchers: weakref.WeakValueDictionary[asyncio.AbstractEventLoop, Watcher] = weakref.WeakValueDictionary()


async def outcome(source: Source[T]) -> T:
    """Sleeps until `source` has something, and takes it."""
    loop = asyncio.get_running_loop()
    watcher = _watchers.get(loop) or _watchers.setdefault(loop, Watcher(loop))
    waker = watcher.spare.pop() if watcher.spare else watcher.bell.waker(next(watcher.tokens))
    try:
        while (result := source._poll(waker)) is None:
            future = watcher.sleeping[waker.token] = loop.create_future()
            await future
        return result
    finally:
        watcher.sleeping.pop(waker.token, None)
        watcher.spare.append(waker)


async def end(source: Source[int]) -> None:
    """Sleeps until a transfer has ended or a counter has fired."""
    await outcome(source)
