"""Matching a name in a user's file to one of the ids that are known, however the file spells it.

Results files, tables of regions and long videos' names all match this way. Their paths may be another machine's, so
folders only tell namesakes apart. `files.Folder` is stricter, since on disk another folder holds another image.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from pathlib import PurePosixPath

Id = int | str


def video_stems(video_id: str) -> list[str]:
    """Return the names that a video's file may have. ActivityNet's files often lack the `v_` that begins its ids."""
    return list(dict.fromkeys([video_id.removeprefix("v_"), video_id]))


class Names:
    """The known ids, each of which is found by its number (139, "139" or "000139") or by the path of its file."""

    def __init__(self, files: Mapping[Id, str]) -> None:
        """Index `files`, which gives each id's file, or an empty string for an id that has none."""
        self._numbered = any(isinstance(id_, int) for id_ in files)
        self._by_text = {str(id_): id_ for id_ in files}
        self._by_file: dict[str, set[Id]] = defaultdict(set)
        for id_, file in files.items():
            name = file.rpartition("/")[2]
            stem = name.rpartition(".")[0]
            for spelling in filter(None, (file, name, stem)):
                self._by_file[spelling].add(id_)

    @classmethod
    def of_videos(cls, video_ids: Iterable[str]) -> "Names":
        """Index the ids of long videos, whose files are named for them."""
        return cls({video_id: video_stems(video_id)[0] for video_id in video_ids})

    def find(self, name: str) -> Id | None:
        """Return the id that `name` means, or None if it fits none or several."""
        if name in self._by_text:
            return self._by_text[name]
        if self._numbered and name.isdecimal():  # A number is never a file's name here: image 5 need not be "5.jpg".
            return self._by_text.get(str(int(name)))
        for ending in path_endings(name):
            if len(ids := self._by_file.get(ending, ())) == 1:
                return min(ids)
        return None if self._numbered else self._by_text.get(PurePosixPath(name).stem)


def path_endings(file: str) -> Iterator[str]:
    """Yield ever shorter ends of a path: a/b/c.jpg, b/c.jpg, c.jpg and c."""
    path = PurePosixPath(file.replace("\\", "/"))
    yield from ("/".join(path.parts[start:]) for start in range(len(path.parts)))
    yield path.stem
