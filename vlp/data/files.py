"""Finding images and clips on disk: all those under a folder, or the one that an annotation names."""

import logging
import os
import re
import unicodedata
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator
from functools import cached_property
from pathlib import Path

from vlp.data.rules import CURRENT_RULES, FIRST_RULES
from vlp.errors import BadSample, some

log = logging.getLogger(__name__)

HEIF_SUFFIXES = frozenset({".heic", ".heif", ".hif"})
IMAGE_SUFFIXES = HEIF_SUFFIXES | frozenset(
    {".jpg", ".jpeg", ".jfif", ".png", ".webp", ".gif", ".tif", ".tiff", ".bmp", ".avif", ".ppm"}
)
VIDEO_SUFFIXES = frozenset({".mp4", ".m4v", ".avi", ".webm", ".mkv", ".mov", ".mpg", ".mpeg"})
MEDIA_SUFFIXES = IMAGE_SUFFIXES | VIDEO_SUFFIXES
FEATURE_SUFFIXES = frozenset({".npy", ".npz"})

_COCO_STEM = re.compile(r"(?:coco_[a-z]+\d{4}_)?(\d{12})")


def suffixes_under(rules: int, suffixes: Iterable[str]) -> frozenset[str]:
    """Return those of `suffixes` that a run with these rules reads. The first rules know no HEIF files."""
    return frozenset(suffixes) - HEIF_SUFFIXES if rules == FIRST_RULES else frozenset(suffixes)


def suffix_of(name: str) -> str:
    """The extension in lower case, with its dot."""
    _, dot, extension = name.rpartition(".")
    return dot + extension.lower() if dot else ""


def stem_of(name: str, suffixes: Collection[str] = MEDIA_SUFFIXES) -> str:
    """The name without its extension, if that is one of `suffixes`: clip ids hold dots that begin no extension."""
    return name.rpartition(".")[0] if suffix_of(name) in suffixes else name


def fold(name: str) -> str:
    """The name without the differences of letter case and Unicode form that Windows and macOS ignore."""
    return unicodedata.normalize("NFC", name).casefold()


def coco_number(name: str) -> int | None:
    """The id in a file name of COCO's, as of 2014 or of 2017."""
    found = _COCO_STEM.fullmatch(fold(stem_of(stem_of(name.rpartition("/")[2], FEATURE_SUFFIXES))))
    return int(found[1]) if found else None


def walk(paths: Iterable[Path], suffixes: Collection[str]) -> Iterator[Path]:
    """Each file as given, and from each folder the visible files with one of `suffixes`, in sorted order.

    A path that does not exist is passed on too, so that whoever opens it names it and goes on with the rest.
    """
    for path in paths:
        if path.is_dir():
            yield from _descend(path, suffixes, ancestors=())
        else:
            yield path


def _descend(folder: Path, suffixes: Collection[str], ancestors: tuple[Path, ...]) -> Iterator[Path]:
    real = folder.resolve()
    if real in ancestors:  # a link back up
        return
    try:
        with os.scandir(folder) as listing:
            entries = sorted((entry.name, _is_folder(entry)) for entry in listing if not entry.name.startswith("."))
    except PermissionError:
        log.warning("%s: skipped a folder that you have no permission to list", folder)
        return
    for name, is_folder in entries:
        if is_folder:
            yield from _descend(folder / name, suffixes, (*ancestors, real))
        elif suffix_of(name) in suffixes:
            yield folder / name


def _is_folder(entry: os.DirEntry[str]) -> bool:
    try:
        return entry.is_dir()
    except OSError:  # a link to itself
        return False


class Folder:
    """The files under `root`, by the names that annotations give them."""

    def __init__(self, root: Path, suffixes: Collection[str], rules: int = CURRENT_RULES) -> None:
        self.root = root
        self.suffixes = suffixes_under(rules, suffixes)
        self.rules = rules

    def find(self, file: str) -> Path:
        """The one file that `file` means. The folder is listed once, when a name first fails as it is written."""
        wanted = Path(file.replace("\\", "/"))
        suffix = suffix_of(wanted.name)
        other_kind = suffix in MEDIA_SUFFIXES and suffix not in self.suffixes  # x.jpg, when x.npy is asked for
        if not other_kind and os.path.isfile(self.root / wanted):  # noqa: PTH113 (pathlib raises on a long name)
            return self.root / wanted
        matches = self._best_matches(wanted)
        if not matches:
            raise BadSample(f"{file} is not in {self.root}")
        if len(matches) > 1 and len({(self.root / match).resolve() for match in matches}) > 1:
            raise BadSample(f"{file} could be any of {some(matches)} in {self.root}; give its path in full")
        return self.root / matches[0]

    def _best_matches(self, wanted: Path) -> list[Path]:
        namesakes = [Path(found) for found in self._index.get(self._key(wanted.name), ())]
        likeness = {found: _likeness(wanted, found) for found in namesakes if self._may_be(wanted, found)}
        best = max(likeness.values(), default=None)
        return [found for found in likeness if likeness[found] == best]

    def _may_be(self, wanted: Path, found: Path) -> bool:
        """Neither `cats/1.png` nor `dogs/1.jpg` stands in for a missing `cats/1.jpg`."""
        if suffix_of(wanted.name) in self.suffixes and suffix_of(wanted.name) != suffix_of(found.name):
            return False
        if coco_number(wanted.name) is not None:  # COCO's numbers are unique, and its images change folder
            return True
        asked, actual = _folders(wanted), _folders(found)
        if len(actual) >= len(asked):
            return actual[: len(asked)] == asked
        return asked[: len(actual)] == actual and not os.path.isdir(self.root / wanted.parent)  # noqa: PTH112

    def _key(self, name: str) -> str:
        """What all spellings of a name have in common: its stem, or COCO's number."""
        number = coco_number(name)
        return fold(stem_of(stem_of(name, self.suffixes))) if number is None else str(number)  # twice, for x.jpg.npy

    @cached_property
    def _index(self) -> dict[str, list[str]]:
        index = defaultdict(list)
        for path in walk([self.root], self.suffixes):
            index[self._key(path.name)].append(str(path.relative_to(self.root)))
        return index


def _folders(path: Path) -> list[str]:
    """The folders that hold a file, from the innermost outwards."""
    return [fold(part) for part in reversed(path.parts[:-1])]


def _likeness(wanted: Path, found: Path) -> tuple[bool, bool, int, bool]:
    asked, actual = _folders(wanted), _folders(found)
    return (
        fold(wanted.name) == fold(found.name),
        asked == actual,
        sum(ours == theirs for ours, theirs in zip(asked, actual, strict=False)),
        fold(stem_of(wanted.name)) == fold(found.stem),
    )
