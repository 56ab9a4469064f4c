"""`Compact` keeps samples in one buffer, so that forked loader workers share them.

Reading a Python object changes its reference count, so a worker would come to own a copy of every page of annotations.
"""

import io
import pickle
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from types import BuiltinMethodType, MethodType
from typing import Any

import numpy as np

from vlp.data.media.sources import Chunks, Deferred, Segment, VideoFile

# Objects of these types are pickled with their sample. Any other is kept by reference.
_SMALL = (
    MethodType,
    BuiltinMethodType,
    str,
    int,
    float,
    tuple,
    list,
    dict,
    type,
    type(None),
    Path,
    partial,
    Chunks,
    Deferred,
    Segment,
    VideoFile,
)


class Compact(Sequence[Any]):
    """This sequence rebuilds a sample when it is read. It unpickles only what it pickled itself, in memory."""

    def __init__(self, samples: Sequence[tuple[Any, Any, Any]], make: Callable[..., Any]) -> None:
        buffer, ends = io.BytesIO(), [0]
        pickler = _MediaPickler(buffer)
        for key, media, texts in samples:
            pickle.dump((key, texts), buffer)
            pickler.clear_memo()
            pickler.dump(media)
            ends.append(buffer.tell())
        self._bytes, self._ends = buffer.getvalue(), np.array(ends)
        self._shared, self._make = pickler.shared, make

    def __len__(self) -> int:
        return len(self._ends) - 1

    def __getitem__(self, number: Any) -> Any:
        number = range(len(self))[number]
        record = io.BytesIO(self._bytes[self._ends[number] : self._ends[number + 1]])
        key, texts = pickle.load(record)
        unpickler = pickle.Unpickler(record)
        unpickler.persistent_load = self._shared.__getitem__  # type: ignore[method-assign]
        return self._make(key, unpickler.load(), texts)


class _MediaPickler(pickle.Pickler):
    """This pickler keeps by reference what many samples share, such as a shard or a table of features."""

    def __init__(self, buffer: io.BytesIO) -> None:
        super().__init__(buffer)
        self.shared: dict[int, Any] = {}

    def persistent_id(self, value: Any) -> int | None:
        if isinstance(value, _SMALL):
            return None
        self.shared[id(value)] = value
        return id(value)
