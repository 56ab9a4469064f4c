"""A table of weight names that is read in both directions."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from vlp.models.spec import Weights


class Stacked(NamedTuple):
    """Several published weights whose rows make up one of ours, as in a fused `qkv`."""

    names: tuple[str, ...]
    shares: tuple[int, ...] | None = None  # Their numbers of rows are in this ratio. By default they are equal.

    def split(self, weight: Tensor) -> list[Tensor]:
        shares = self.shares or (1,) * len(self.names)
        return list(weight.split([len(weight) * share // sum(shares) for share in shares]))


@dataclass(frozen=True)
class WeightNames:
    """Maps each of our modules or weights to a published family's. A `#` stands for the number of a block.

    A weight that the table lacks keeps its name, so that strict loading reports it.
    """

    table: Mapping[str, str | Stacked]

    def to_ours(self, published: Weights) -> Weights:
        remaining, ours = dict(published), {}
        for our_name, (their_names, _) in self._rows():
            for key in list(remaining):
                if found := _match(their_names[0], key):
                    keys = [_filled(name, found) for name in their_names]
                    if all(key in remaining for key in keys):
                        pieces = [remaining.pop(key) for key in keys]
                        ours[_filled(our_name, found)] = torch.cat(pieces) if len(pieces) > 1 else pieces[0]
        return ours | remaining

    def to_theirs(self, ours: Weights) -> Weights:
        remaining = dict(ours)
        published: Weights = {}
        for our_name, theirs in self._rows():
            for key in list(remaining):
                if found := _match(our_name, key):
                    keys = [_filled(name, found) for name in theirs.names]
                    published.update(zip(keys, theirs.split(remaining.pop(key)), strict=True))
        return published | remaining

    def _rows(self) -> Iterator[tuple[str, Stacked]]:
        for our_name, theirs in self.table.items():
            yield our_name, Stacked((theirs,)) if isinstance(theirs, str) else theirs


def _match(name: str, key: str) -> re.Match[str] | None:
    pattern = r"(?P<block>\d+)".join(map(re.escape, name.split("#")))
    return re.fullmatch(pattern + r"(?P<rest>\..+|)", key)


def _filled(name: str, found: re.Match[str]) -> str:
    return name.replace("#", found.groupdict().get("block", "")) + found["rest"]
