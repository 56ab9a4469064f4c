"""What a finished run leaves for people to read."""

from collections.abc import Mapping, Sequence
from pathlib import Path

from PIL import Image

from vlp.data.media import Media, Stored, pictures
from vlp.data.visual import even_times
from vlp.report import Example, write_report
from vlp.train.journal import read_history


def report(folder: Path, title: str, facts: Mapping[str, str], galleries: Mapping[str, Sequence[Example]]) -> None:
    history = read_history(folder)
    write_report(
        folder / "report.html", title=title, facts=facts, history=history, scores={}, intervals={}, galleries=galleries
    )


def thumbnails(media: Media) -> list[Image.Image]:
    return [] if isinstance(media, Stored) else pictures(media, even_times(4), min_side=256)
