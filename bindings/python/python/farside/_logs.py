"""Carries records from engines' threads, which never take the GIL, to the logger "farside"."""

import atexit
import logging
import os
import select
import threading

from . import _native

_logger = logging.getLogger("farside")
_lock = threading.RLock()
_pipe: tuple[int, int] | None = None
_unread = b""
_exiting = False


def start() -> None:
    """Opens the pipe and starts its reader, once in each process."""
    global _pipe
    with _lock:
        if _pipe is None and not _exiting:
            _pipe = os.pipe2(os.O_CLOEXEC | os.O_NONBLOCK)
            _native.log_to(_pipe[1])
            threading.Thread(target=_read, args=(_pipe[0],), name="farside-logs", daemon=True).start()


def deliver() -> None:
    """Logs the records that are in the pipe."""
    global _unread
    with _lock:
        if _pipe is None or _exiting:
            return
        try:
            *records, _unread = (_unread + os.read(_pipe[0], 1 << 20)).split(b"\0")
        except BlockingIOError:
            return
        for record in filter(None, records):
            _logger.log(record[0], "%s", record[1:].decode(errors="replace"))


def _read(pipe: int) -> None:
    poller = select.poll()
    poller.register(pipe, select.POLLIN)
    while poller.poll() and not _exiting:
        deliver()
        _native.collect()


@atexit.register
def _stop() -> None:
    """The interpreter aborts if it ends while a daemon thread is writing to stderr."""
    global _exiting
    with _lock:
        deliver()
        _exiting = True


def _forget_parent() -> None:
    global _lock, _pipe, _unread
    _native.log_to(-1)
    for end in _pipe or ():
        os.close(end)
    _lock, _pipe, _unread = threading.RLock(), None, b""


os.register_at_fork(after_in_child=_forget_parent)
