"""Shards as a source of samples."""

from functools import lru_cache

from vlp.data.order import LaneOrder, chunk_and_lanes
from vlp.data.shard import Shard
from vlp.data.shard_list import Counted
from vlp.data.source import Sample
from vlp.errors import UserError


class ShardSource:
    """Reads shards in lane order. It holds no images, only the tables of contents of the shards it is in."""

    def __init__(self, shards: list[Counted], batch_size: int, seed: int) -> None:
        self._shards, self._counts = shards, [shard.samples for shard in shards]
        self._total = sum(self._counts)
        self._order = lru_cache(maxsize=1)(lambda epoch: LaneOrder(self._counts, batch_size, seed, epoch))
        # A lane that crosses from one shard to the next reads from both for the length of a block.
        self._open = lru_cache(maxsize=2 * chunk_and_lanes(batch_size)[1])(self._open_shard)

    def __len__(self) -> int:
        return self._total

    def read(self, epoch: int, place: int) -> Sample:
        shard, number = self._order(epoch).locate(place)
        return self._open(shard).read(number)

    def _open_shard(self, index: int) -> Shard:
        path, count = self._shards[index]
        shard = Shard(path)
        if len(shard) > count:
            raise UserError(
                f"{path} holds {len(shard):,} samples but its count file says {count:,}, so some would never be seen; "
                "mend or delete the count file"
            )
        return shard
