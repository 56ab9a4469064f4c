"""Finding images and clips on disk: all those under a folder, or the one that an annotation names."""

import logging
import os
import re
import unicodedata
from collections import Counter, defaultdict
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

_UNREAD_FORMATS = {
    "camera RAW": "3fr arw cr2 cr3 crw dng erf iiq kdc mrw nef nrw orf pef raf raw rw2 rwl sr2 srf srw x3f",
    "other images": "apng avifs dcm dds exr hdr heics heifs ico j2k jp2 jpe jpx jxl jxr mpo pbm pcx pgm pnm qoi tga",
    "drawings": "ai emf eps psb psd svg svgz wmf xcf",
    "other videos": "3g2 3gp asf divx dv f4v flv h264 h265 hevc m2ts m2v mts mxf ogv qt rm rmvb ts vob wmv y4m",
}
_LOOKS_LIKE_MEDIA = MEDIA_SUFFIXES | {f".{name}" for names in _UNREAD_FORMATS.values() for name in names.split()}
_COCO_STEM = re.compile(r"(?:coco_[a-z]+\d{4}_)?(\d{12})")
_COCO_FOLDER = re.compile(r"(train|val|trainval|test|unlabeled)201[457]|(ms)?coco(201[457])?")


def suffixes_under(rules: int, suffixes: Iterable[str]) -> frozenset[str]:
    """Return those of `suffixes` that a run with these rules reads. The first rules know no HEIF files."""
    return frozenset(suffixes) - HEIF_SUFFIXES if rules == FIRST_RULES else frozenset(suffixes)


def suffix_of(name: str) -> str:
    """Return the extension in lower case, with its dot."""
    _, dot, extension = name.rpartition(".")
    return dot + extension.lower() if dot else ""


def stem_of(name: str, suffixes: Collection[str] = MEDIA_SUFFIXES) -> str:
    """Return the name without its extension, if that is one of `suffixes`. Other dots may belong to a clip's id."""
    return name.rpartition(".")[0] if suffix_of(name) in suffixes else name


def fold(name: str) -> str:
    """Return the name without the differences of letter case and Unicode form that Windows and macOS ignore."""
    return unicodedata.normalize("NFC", name).casefold()


def coco_number(name: str) -> int | None:
    """Return the id in a file name of COCO 2014 or 2017, or None for any other name."""
    found = _COCO_STEM.fullmatch(fold(stem_of(stem_of(name.rpartition("/")[2], FEATURE_SUFFIXES))))
    return int(found[1]) if found else None


def walk(paths: Iterable[Path], suffixes: Collection[str]) -> Iterator[Path]:
    """Yield each file as given, and from each folder the visible files with one of `suffixes`, in sorted order.

    A path that does not exist is passed on too, so that whoever opens it names it and goes on with the rest.
    A folder's other images and videos are counted in the log.
    """
    for path in paths:
        if not path.is_dir():
            yield path
            continue
        skipped = []
        for file in _descend(path, ancestors=()):
            if (suffix := suffix_of(file.name)) in suffixes:
                yield file
            elif suffix in _LOOKS_LIKE_MEDIA:
                skipped.append(str(file.relative_to(path)))
        _report_skipped_media(path, skipped)


def holds_any(folder: Path, suffixes: Collection[str]) -> bool:
    """Say whether any visible file under `folder` has one of `suffixes`."""
    return any(suffix_of(file.name) in suffixes for file in _descend(folder, ancestors=()))


def _report_skipped_media(folder: Path, files: list[str]) -> None:
    if files:
        counts = ", ".join(f"{count:,} {suffix}" for suffix, count in Counter(map(suffix_of, files)).most_common())
        log.warning("%s: skipped images or videos that cannot be used here (%s): %s", folder, counts, some(files))


def _descend(folder: Path, ancestors: tuple[Path, ...]) -> Iterator[Path]:
    real = folder.resolve()
    if real in ancestors:  # A link leads back up.
        return
    try:
        with os.scandir(folder) as listing:
            entries = sorted((entry.name, _is_folder(entry)) for entry in listing if not entry.name.startswith("."))
    except PermissionError:
        log.warning("%s: skipped a folder that you have no permission to list", folder)
        return
    for name, is_folder in entries:
        if is_folder:
            yield from _descend(folder / name, (*ancestors, real))
        else:
            yield folder / name


def _is_folder(entry: os.DirEntry[str]) -> bool:
    try:
        return entry.is_dir()
    except OSError:  # A link leads to itself.
        return False


Found = Path | BadSample


class Folder:
    """The files under `root`, by the names that annotations give them."""

    def __init__(self, root: Path, suffixes: Collection[str], rules: int = CURRENT_RULES) -> None:
        self.root = root
        self.suffixes = suffixes_under(rules, suffixes)
        self.rules = rules

    def find_all(self, files: Iterable[str]) -> dict[str, Found]:
        """Return each name's file, or the reason that it has none. Names in different folders never share a file."""
        found: dict[str, Found] = {}
        for file in dict.fromkeys(files):
            try:
                found[file] = self.find(file)
            except BadSample as fault:
                found[file] = BadSample(str(fault))  # A new error holds no traceback in memory.
        return found if self.rules == FIRST_RULES else without_stand_ins(found)

    def find(self, file: str) -> Path:
        """Return the one file that `file` means. The folder is listed once, when a name first fails as written."""
        wanted = _as_path(file)
        suffix = suffix_of(wanted.name)
        other_kind = suffix in MEDIA_SUFFIXES and suffix not in self.suffixes  # The features of x.jpg are in x.npy.
        if not other_kind and os.path.isfile(self.root / wanted):  # noqa: PTH113 (pathlib raises on a long name)
            return self.root / wanted
        matches = self._best_matches(wanted)
        if not matches:
            raise BadSample(f"{file} is not in {self.root}")
        if len(matches) > 1 and len({(self.root / match).resolve() for match in matches}) > 1:
            raise BadSample(f"{file} could be any of {some(matches)} in {self.root}; give its path in full")
        return self.root / matches[0]

    def _best_matches(self, wanted: Path) -> list[Path]:
        candidates = map(Path, sorted({*self._in_agreeing_folders(wanted), *self._moved_by_coco(wanted)}))
        likeness = {found: _likeness(wanted, found) for found in candidates if self._names_agree(wanted, found)}
        best = max(likeness.values(), default=None)
        return [found for found in likeness if likeness[found] == best]

    def _in_agreeing_folders(self, wanted: Path) -> Iterator[str]:
        """Yield the namesakes whose path ends with the wanted one, or is its end. So `cats/` is never `dogs/`."""
        key, folders = self._key(wanted.name), _folders(wanted)
        yield from self._index.by_inner_folders.get((key, *folders), ())
        if not self._has_folder_of(wanted):
            for depth in range(len(folders)):
                yield from self._index.by_all_folders.get((key, *folders[:depth]), ())

    def _moved_by_coco(self, wanted: Path) -> list[str]:
        """Return the namesakes in other folders that are the same image of COCO's, whose years divide them anew.

        Twelve digits alone prove nothing, since other data sets number their files so too.
        """
        if coco_number(wanted.name) is None:
            return []
        key = self._key(wanted.name)
        namesakes = self._index.by_inner_folders.get((key,), [])
        if self.rules == FIRST_RULES:
            return namesakes
        if not _has_coco_prefix(wanted):
            return self._index.with_coco_prefix.get(key, []) if _is_cocos(wanted) else []
        if self._has_folder_of(wanted):
            return [found for found in namesakes if _is_cocos(Path(found))]
        return namesakes

    def _names_agree(self, wanted: Path, found: Path) -> bool:
        """Say whether two namesakes are one file. Neither `1.png` nor `000000000001.jpg` is a missing `1.jpg`."""
        if suffix_of(wanted.name) not in self.suffixes:
            return True
        if suffix_of(wanted.name) != suffix_of(found.name):
            return False
        if self.rules == FIRST_RULES or fold(wanted.name) == fold(found.name):
            return True
        return coco_number(wanted.name) is not None and coco_number(found.name) is not None

    def _has_folder_of(self, wanted: Path) -> bool:
        return os.path.isdir(self.root / wanted.parent)  # noqa: PTH112 (pathlib raises on a long name)

    def _key(self, name: str) -> str:
        """Return what all spellings of a name have in common: its stem, or COCO's number."""
        if (number := coco_number(name)) is not None:
            return str(number)
        return fold(stem_of(stem_of(name, self.suffixes), self._media_suffixes))  # x.jpg.npy has two extensions.

    @cached_property
    def _media_suffixes(self) -> frozenset[str]:
        return suffixes_under(self.rules, MEDIA_SUFFIXES)

    @cached_property
    def _index(self) -> "_Index":
        index = _Index()
        for path in walk([self.root], self.suffixes):
            index.add(self._key(path.name), path.relative_to(self.root))
        return index


class _Index:
    """Files by their name's key and their folders, so that a search never looks at namesakes in other folders."""

    def __init__(self) -> None:
        self.by_all_folders: dict[tuple[str, ...], list[str]] = defaultdict(list)
        self.by_inner_folders: dict[tuple[str, ...], list[str]] = defaultdict(list)
        self.with_coco_prefix: dict[str, list[str]] = defaultdict(list)

    def add(self, key: str, path: Path) -> None:
        file, folders = str(path), _folders(path)
        self.by_all_folders[key, *folders].append(file)
        for depth in range(len(folders) + 1):
            self.by_inner_folders[key, *folders[:depth]].append(file)
        if _has_coco_prefix(path):
            self.with_coco_prefix[key].append(file)


def without_stand_ins(found: dict[str, Found]) -> dict[str, Found]:
    """Leave a file that names in several folders lead to with the name that gives most of its path, or with none.

    So where `a.jpg` is missing, it does not get the `dogs/a.jpg` that another annotation is about.
    """
    names_of = defaultdict(list)
    for name, path in found.items():
        if isinstance(path, Path):
            names_of[path].append(name)
    refused: dict[str, Found] = {}
    for path, names in names_of.items():
        if len(names) > 1:
            for name in _not_named_by(path, names):
                refused[name] = BadSample(f"{name} has no file of its own: {path} also fits a name in another folder")
    return found | refused


def _not_named_by(path: Path, names: list[str]) -> list[str]:
    """Return those of the names that lead to `path` whose folders show that they mean another file."""
    asked = {name: _folders(_as_path(name)) for name in names}
    if len(set(asked.values())) == 1 or any(_has_coco_prefix(_as_path(name)) for name in (path.name, *names)):
        return []
    actual = _folders(path)
    fitting = [folders for folders in asked.values() if actual[: len(folders)] == folders]
    fullest = max(fitting, key=len, default=None)
    return [name for name, folders in asked.items() if folders != fullest]


def _as_path(file: str) -> Path:
    return Path(file.replace("\\", "/"))


def _has_coco_prefix(path: Path) -> bool:
    """Say whether a file is named like `COCO_val2014_000000000042.jpg`."""
    return fold(path.name).startswith("coco_") and coco_number(path.name) is not None


def _is_cocos(path: Path) -> bool:
    """Say whether a numbered file's name or folder shows that it is COCO's."""
    return _has_coco_prefix(path) or _COCO_FOLDER.fullmatch(fold(path.parent.name)) is not None


def _folders(path: Path) -> tuple[str, ...]:
    """Return the folders that hold a file, from the innermost outwards."""
    return tuple(fold(part) for part in reversed(path.parts[:-1]))


def _likeness(wanted: Path, found: Path) -> tuple[bool, bool, int, bool]:
    """Return a key that is highest for the namesake that best fits the wanted path."""
    asked, actual = _folders(wanted), _folders(found)
    return (
        fold(wanted.name) == fold(found.name),
        asked == actual,
        sum(left == right for left, right in zip(asked, actual, strict=False)),
        fold(stem_of(wanted.name)) == fold(found.stem),
    )
