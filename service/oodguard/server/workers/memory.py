"""Memory that the processes share. It is in no file system, and goes when they do."""

import ctypes
import mmap
import os
import sys
from collections import defaultdict

import numpy as np

from oodguard.images import PIXELS_AT_ONCE, Pixels, decode_within
from oodguard.server.protocol.budget import Gate
from oodguard.server.protocol.uploads import parsing
from oodguard.server.serving.predictor import Predictor

LIMITS, TERM_BYTES = 4, 8
KEPT_PIXEL_BYTES = 16_000_000
MFD_CLOEXEC = 1


def new_memory(size: int = 0) -> int:
    if sys.platform != "linux":
        raise OSError("they need Linux")
    # From libc, since portable builds of Python, such as uv's, have no os.memfd_create.
    descriptor: int = ctypes.CDLL(None, use_errno=True).memfd_create(b"oodguard", MFD_CLOEXEC)
    if descriptor < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    os.ftruncate(descriptor, size)
    return descriptor


class Ledger:
    """What each process uses of each limit. The coordinator is number 0."""

    def __init__(self, descriptor: int) -> None:
        self.descriptor = descriptor
        terms = memoryview(mmap.mmap(descriptor, 0)).cast("q")
        width = len(terms) // LIMITS
        self._limits = [terms[at : at + width] for at in range(0, len(terms), width)]

    @classmethod
    def for_workers(cls, count: int) -> Ledger:
        return cls(new_memory(LIMITS * TERM_BYTES * (1 + count)))

    def join(self, number: int, service: Predictor) -> None:
        decode_within(decoding := Gate(PIXELS_AT_ONCE))
        usages = (service.queue, service.uploads, parsing, decoding)
        for usage, terms in zip(usages, self._limits, strict=True):
            usage.share(terms, number)

    def release(self, number: int) -> None:
        """Give back all that a dead worker held."""
        for terms in self._limits:
            terms[number] = 0


class PixelWriter:
    """A worker's decoded images. The memory grows with the number that wait at once."""

    def __init__(self, descriptor: int) -> None:
        self._descriptor, self._end = descriptor, 0
        self._free = defaultdict[int, list[int]](list)

    def put(self, pixels: Pixels) -> int:
        """Return the image's offset."""
        if free := self._free[pixels.size]:
            offset = free.pop()
        else:
            offset, self._end = self._end, self._end + pixels.size
        if os.pwrite(self._descriptor, np.ascontiguousarray(pixels).data, offset) < pixels.size:
            raise MemoryError("There is no room for a decoded image.")
        return offset

    def release(self, offsets: list[int], size: int) -> None:
        self._free[size] += offsets

    def trim(self) -> None:
        """Give back what a burst took. No image may be waiting."""
        if self._end > KEPT_PIXEL_BYTES:
            os.ftruncate(self._descriptor, 0)
            self._end = 0
            self._free.clear()


class PixelReader:
    """The coordinator's view of one worker's images. It takes over the descriptor."""

    def __init__(self, descriptor: int) -> None:
        self._descriptor, self._view = descriptor, memoryview(b"")

    def at(self, offset: int, size: int) -> memoryview:
        if offset + size > len(self._view):
            self._view = memoryview(mmap.mmap(self._descriptor, 0, access=mmap.ACCESS_READ))
        return self._view[offset : offset + size]

    def close(self) -> None:
        """Views that were handed out stay valid."""
        os.close(self._descriptor)
