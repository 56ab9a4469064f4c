"""A mixture draws from several sources in fixed shares, as a pure function of the position in the run."""

import math
from collections.abc import Sequence
from fractions import Fraction

from vlp.data.sample import Sample, Source


class Mixture:
    """Each source goes through its epochs at its own pace, and gives its share of the run's samples.

    With two sources, every step has each one's share to a sample. With more, that holds only for the first source: the
    others keep their shares over the run, but come in bursts.

    An epoch of the mixture is as many samples as all sources hold, rounded up to whole steps. A sample takes the same
    place in the batch as it would from its source alone, so each rank still keeps to a few lanes.
    """

    def __init__(self, sources: Sequence[Source], weights: Sequence[Fraction], batch_size: int) -> None:
        self._sources, self._batch_size = sources, batch_size
        self._length = math.ceil(sum(map(len, sources)) / batch_size) * batch_size
        self._shares_of_rest = [weight / sum(weights[index:]) for index, weight in enumerate(weights)]

    def __len__(self) -> int:
        return self._length

    def read(self, epoch: int, place: int) -> Sample:
        index, position = self.locate(epoch * self._length + place)
        source = self._sources[index]
        return source.read(*divmod(position, len(source)))

    def locate(self, position: int) -> tuple[int, int]:
        """Return which source fills this position in the run, and how many samples that source gave before.

        Think of the run as a grid, with a row for each step and a column for each slot of the batch.
        """
        width = self._batch_size
        row, column = divmod(position, width)
        for index, share in enumerate(self._shares_of_rest):
            # After r rows this source has given its first r × width × share samples; count those in this column.
            given = (rows * width * share.numerator // share.denominator for rows in (row, row + 1))
            before, after = ((count + width - 1 - column) // width for count in given)
            if after > before:
                return index, before * width + column
            # The rest is a stream of its own. It has more rows in the last columns, so those become its first.
            row, column = row - before, width - 1 - column
        raise AssertionError("the last source takes all that is left")
