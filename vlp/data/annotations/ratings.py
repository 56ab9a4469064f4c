"""Flickr8k's expert ratings (Hodosh et al. 2013): how well a caption of one image fits another."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

from vlp.data.annotations.source import read_annotations
from vlp.data.records import Captioned
from vlp.errors import UserError

_ROW = re.compile(r'"?([^\s",;]+)[\s",;]+([^\s",;]+)#(\d+)((?:[\s",;]+\d+(?:\.\d+)?)+)[\s",;]*')


class Rated(NamedTuple):
    image: Captioned
    caption: str
    ratings: list[float]


def read_ratings(path: Path, images: Mapping[str, Captioned]) -> list[Rated]:
    """Return the rated captions. `images` has the references by file name. A title or header is skipped."""
    rated: list[Rated] = []
    for number, line in enumerate(read_annotations(path).split("\n"), 1):
        if row := _ROW.fullmatch(line.strip()):
            try:
                ratings = list(map(float, re.findall(r"[\d.]+", row[4])))
                rated.append(Rated(images[row[1]], images[row[2]].texts[int(row[3])], ratings))
            except LookupError:
                raise UserError(f"{path}, line {number}: the references lack {row[1]} or {row[2]}#{row[3]}") from None
        elif re.search(r"#\d", line) or (rated and line.strip(" \t,;")):
            raise UserError(f"{path}, line {number}: expected an image, a caption's id such as 1.jpg#2, and ratings")
    if not rated:
        raise UserError(f"{path} has no lines of an image, a caption's id such as 1.jpg#2, and ratings")
    return rated
