"""The samples of one WebDataset shard."""

import json
from collections import defaultdict
from functools import partial
from pathlib import Path

import numpy as np

from vlp.data.features import read_features
from vlp.data.files import FEATURE_SUFFIXES, IMAGE_SUFFIXES, VIDEO_SUFFIXES
from vlp.data.media import Deferred, Present, VideoFile
from vlp.data.source import Sample
from vlp.data.tar import DamagedTar, members, read_span
from vlp.errors import BadSample

MAX_MEMBER_BYTES = 1 << 30

_IMAGE, _CLIP, _FEATURES, _TEXT, _JSON = range(5)
_ROLES = {
    **dict.fromkeys(IMAGE_SUFFIXES, _IMAGE),
    **dict.fromkeys(VIDEO_SUFFIXES, _CLIP),
    **dict.fromkeys(FEATURE_SUFFIXES, _FEATURES),
    ".txt": _TEXT,
    ".json": _JSON,
}


class Shard:
    """Finds the samples from the tar's headers, and reads only those that it is asked for.

    A sample is the members that share a name up to its last dot, wherever they lie. Other members are never opened.
    """

    def __init__(self, path: Path) -> None:
        self.path = path
        self.damage: str | None = None
        spans: dict[str, list[int]] = defaultdict(lambda: [0] * 10)  # an offset and a size for each role
        repeats: dict[str, str] = {}
        try:
            for name, offset, size in members(path):
                stem, _, suffix = name.rpartition(".")
                role = _ROLES.get(f".{suffix.lower()}")
                if role is None or stem.rpartition("/")[2].startswith((".", "__")):
                    continue
                if spans[repeats.get(stem, stem)][2 * role]:  # the key is used again, by a sample of its own
                    repeats[stem] = f"{stem}#{len(spans)}"
                spans[repeats.get(stem, stem)][2 * role : 2 * role + 2] = offset, size
        except DamagedTar as error:
            self.damage = str(error)
        _join_halves(spans)
        self._keys = np.array([key.encode() for key in spans])
        self._spans = np.array(list(spans.values()), dtype=np.int64).reshape(-1, 5, 2)

    def __len__(self) -> int:
        return len(self._keys)

    def read(self, number: int) -> Sample:
        if number >= len(self):
            reason = self.damage or f"it holds only {len(self):,} samples, fewer than its count file says"
            raise BadSample(f"{self.path}, sample {number + 1:,}: {reason}")
        key = f"{self.path}:{self._keys[number].decode()}"
        try:
            captions = _captions(self._member(number, _TEXT), self._member(number, _JSON))
        except BadSample as fault:
            raise BadSample(f"{key}: {fault}") from None
        return Sample(key, Deferred(partial(self._media, number)), captions)

    def _media(self, number: int) -> Present:
        if clip := self._member(number, _CLIP):
            return VideoFile(clip)
        if image := self._member(number, _IMAGE):
            return image
        if features := self._member(number, _FEATURES):
            return read_features(features)
        raise BadSample("it has no image")

    def _member(self, number: int, role: int) -> bytes:
        offset, size = self._spans[number, role].tolist()
        if size > MAX_MEMBER_BYTES:
            raise BadSample(f"a member is larger than {MAX_MEMBER_BYTES:,} bytes")
        return read_span(self.path, offset, size) if size else b""


def _join_halves(spans: dict[str, list[int]]) -> None:
    """Apply WebDataset's own rule, that a key ends at the first dot, to names that make no whole sample.

    So `1.image.jpg` goes with `1.caption.txt`, and `1.mask.png` beside `1.jpg` and `1.txt` is not a sample.
    """
    halves = [key for key, span in spans.items() if not (any(span[: 2 * _TEXT]) and any(span[2 * _TEXT :]))]
    for key in halves:
        folder, slash, name = key.rpartition("/")
        if "." in name:
            half, whole = spans.pop(key), spans[folder + slash + name.partition(".")[0]]
            for role in range(0, len(half), 2):
                if not whole[role]:
                    whole[role : role + 2] = half[role : role + 2]


def _captions(text_member: bytes, json_member: bytes) -> tuple[str, ...]:
    """A list in the `.json` comes first, then the `.txt` with a caption a line, then one caption in the `.json`."""
    try:
        text = text_member.decode("utf-8-sig")
    except UnicodeDecodeError:
        raise BadSample("its caption is not UTF-8") from None
    listed = _listed_captions(json_member)
    if isinstance(listed, list):
        return tuple(caption for caption in listed if isinstance(caption, str))
    if isinstance(listed, str) and text.strip() in ("", listed.strip()):  # one caption, even with a line break in it
        return (listed,)
    return tuple(text.splitlines())


def _listed_captions(json_member: bytes) -> object:
    try:
        record = json.loads(json_member)
        return record.get("captions") or record.get("caption") or record.get("text")
    except (ValueError, AttributeError, RecursionError):  # the .txt may still have the caption
        return None
