"""driver.h for drivers in Python. The variable BENCH_HARNESS gives the path of the harness's library."""

import ctypes
import os
import struct
import sys
import threading
import traceback
from abc import ABC, abstractmethod
from ctypes import CFUNCTYPE, POINTER, c_char_p, c_uint64, c_void_p
from typing import Any, ClassVar, NamedTuple

import numpy as np
from numpy.typing import NDArray

SERVE, WATCH = range(2)
MERGES, CONFIRMS = 1, 2
CARD = 65536
NAP = 0.005

Numbers = NDArray[np.uint64]

# All addresses but the first word's, as one array. A slice of it is the quickest view of a list of the harness's.
_BYTES = memoryview((c_uint64 * (1 << 54)).from_address(8)).cast("B")
_WORDS: Numbers = np.frombuffer(_BYTES, np.uint64)


def numbers(address: int, count: int) -> Numbers:
    first = (address >> 3) - 1
    return _WORDS[first : first + count]


def view(address: int, nbytes: int) -> memoryview:
    return _BYTES[address - 8 : address - 8 + nbytes]


class Batch(NamedTuple):
    """The lists are addresses for `numbers`, so that a driver pays only for those that it uses."""

    peer: int
    write: int
    notify: int
    entries: int
    local: int
    remote: int
    sizes: int
    size: int
    local_pages: int
    remote_pages: int


class Setup(ctypes.Structure):
    _fields_ = (("host", c_char_p), ("lanes", c_uint64), ("peers", c_uint64), ("rank", c_uint64))


class Driver(ABC):
    """As `struct bench_driver`. It may have `prepare` and `fetch_add` too."""

    flags: ClassVar[int] = 0

    @abstractmethod
    def open(self, host: str, lanes: int, rank: int) -> str: ...
    @abstractmethod
    def enroll(self, memory: int | None, nbytes: int) -> int: ...
    @abstractmethod
    def card(self) -> bytes: ...
    @abstractmethod
    def connect(self, peer: int, card: bytes) -> None: ...
    @abstractmethod
    def start(self, lane: int, batch: Batch) -> None: ...
    @abstractmethod
    def finish(self, lane: int) -> None: ...
    @abstractmethod
    def progress(self, patience: int) -> int: ...


class _Table(ctypes.Structure):
    _fields_ = (
        ("flags", c_uint64),
        ("open", CFUNCTYPE(c_void_p, POINTER(Setup))),
        ("enroll", CFUNCTYPE(c_void_p, c_void_p, c_uint64)),
        ("card", CFUNCTYPE(c_uint64, c_void_p)),
        ("connect", CFUNCTYPE(None, c_uint64, c_void_p, c_uint64)),
        ("prepare", CFUNCTYPE(None, c_uint64)),
        ("start", CFUNCTYPE(None, c_uint64, c_void_p)),
        ("finish", CFUNCTYPE(None, c_uint64)),
        ("fetch_add", CFUNCTYPE(c_uint64, c_uint64, c_uint64)),
        ("progress", CFUNCTYPE(c_uint64, c_uint64)),
    )


def serve(driver: Driver) -> None:
    """Obeys the benchmark until that ends, and then exits."""
    version, thread = ctypes.create_string_buffer(256), threading.local()
    unpack, new, begin = struct.Struct("4Q3PQ2P").unpack_from, tuple.__new__, driver.start

    def fail(unraisable: Any) -> None:
        traceback.print_exception(unraisable.exc_value)
        os._exit(1)

    def open_library(setup: Any) -> int:
        version.value = driver.open(setup[0].host.decode(), setup[0].lanes, setup[0].rank).encode()
        return ctypes.addressof(version)

    def write_card(address: int) -> int:
        card = driver.card()
        view(address, CARD)[: len(card)] = card
        return len(card)

    def connect(peer: int, card: int, length: int) -> None:
        driver.connect(peer, ctypes.string_at(card, length))

    def start(lane: int, address: int) -> None:
        if not thread.__dict__:
            # Otherwise Python would make and destroy a state for the harness's thread in every call.
            thread.state = ctypes.pythonapi.PyGILState_Ensure()
        begin(lane, new(Batch, unpack(_BYTES, address - 8)))

    # An exception cannot leave a callback, and would only be printed.
    sys.unraisablehook = fail
    own = {"open": open_library, "card": write_card, "connect": connect, "start": start}
    table = _Table(driver.flags)
    fields: Any = _Table._fields_
    for name, kind in fields[1:]:
        if function := own.get(name, getattr(driver, name, None)):
            setattr(table, name, kind(function))
    ctypes.CDLL(os.environ["BENCH_HARNESS"]).bench_serve(ctypes.byref(table))
