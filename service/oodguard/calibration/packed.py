"""Large named arrays that are stored once, and read only when they are needed."""

import hashlib
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray
from safetensors.numpy import load, save

Arrays = Mapping[str, NDArray[Any]]


def pack(arrays: Arrays) -> bytes:
    return save({name: np.asarray(each, order="C") for name, each in arrays.items()})


def unpack(content: bytes) -> Arrays:
    return load(content)


@dataclass(frozen=True)
class Packed:
    """A safetensors file, whose `key` is its SHA-256."""

    key: str
    read: Callable[[], bytes]

    @classmethod
    def of(cls, content: bytes) -> Self:
        return cls(hashlib.sha256(content).hexdigest(), lambda: content)
