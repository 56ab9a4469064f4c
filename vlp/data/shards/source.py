"""`ShardSource` gives a loader the samples of many shards."""

import logging
import os
import threading
from concurrent.futures import Future
from dataclasses import dataclass
from functools import lru_cache

from vlp.data.rules import CURRENT_RULES
from vlp.data.sample import Sample
from vlp.data.sampler import BLOCK, LaneOrder, chunk_and_lanes
from vlp.data.shards.listing import Counted
from vlp.data.shards.reader import Location, Shard
from vlp.data.shards.remote import Remote
from vlp.errors import UserError, some
from vlp.system import allow_many_open_files

log = logging.getLogger(__name__)


def kept_for(batch_size: int) -> int:
    """Return for how many samples of the run a shard stays open after it was last wanted.

    A lane reads from two shards for the length of a block, and a worker takes only some of the steps.
    """
    return 4 * BLOCK * chunk_and_lanes(batch_size)[1]


@dataclass
class _Held:
    """This is a shard that is open, or that a thread is opening."""

    shard: Future[Shard]
    wanted_at: int  # This is the latest position in the run that needs the shard.
    process: int  # This is the id of the process whose thread opens it.


class ShardSource:
    """This source reads shards in `LaneOrder`. It holds no images, only the tables of contents of the open shards.

    While a lane is in one remote shard, the next is fetched.
    """

    def __init__(
        self,
        shards: list[Counted],
        batch_size: int,
        seed: int,
        skip_uncounted: bool = False,
        rules: int = CURRENT_RULES,
    ) -> None:
        allow_many_open_files()
        counts = [shard.samples for shard in shards]
        self._shards, self._total, self._skip_uncounted = shards, sum(counts), skip_uncounted
        self._rules = rules
        self._order = lru_cache(maxsize=2)(lambda epoch: LaneOrder(counts, batch_size, seed, epoch))
        self._held: dict[int, _Held] = {}
        chunk, lanes = chunk_and_lanes(batch_size)
        self._patience = kept_for(batch_size)
        is_remote = any(isinstance(shard.location, Remote) for shard in shards)
        # The sample that comes `_ahead` places later is in the same lane, and half a shard further on.
        chunks_in_half_a_shard = self._total // len(shards) // 2 // chunk
        self._ahead = chunks_in_half_a_shard * chunk * lanes if is_remote else 0

    def __len__(self) -> int:
        return self._total

    def read(self, epoch: int, place: int) -> Sample:
        order, position = self._order(epoch), epoch * self._total + place
        index, number = order.locate(place)
        shard = self._hold(index, position, position).result()
        if self._ahead and place + self._ahead < self._total:
            upcoming_index, _ = order.locate(place + self._ahead)
            self._hold(upcoming_index, position + self._ahead, position)
        return shard.read(number)

    def _hold(self, index: int, wanted_at: int, now: int) -> Future[Shard]:
        """Return the future of a shard. If it is not held yet, start to open it and drop those no longer wanted."""
        held = self._held.get(index)
        if not held or not (held.shard.done() or held.process == os.getpid()):  # Threads do not survive a fork.
            self._held = {key: other for key, other in self._held.items() if other.wanted_at > now - self._patience}
            held = self._held[index] = _Held(Future(), wanted_at, os.getpid())
            # The thread is a daemon, so that a run that stops does not wait for a transfer.
            threading.Thread(target=self._open, args=(index, held.shard), daemon=True).start()
        held.wanted_at = max(held.wanted_at, wanted_at)
        return held.shard

    def _open(self, index: int, result: Future[Shard]) -> None:
        try:
            result.set_result(self._checked(*self._shards[index]))
        except Exception as error:
            result.set_exception(error)

    def _checked(self, location: Location, count: int) -> Shard:
        shard = Shard(location, self._rules)
        if shard.damage:
            log.warning("%s: %s", location, some(shard.damage))
        if len(shard) > count:
            fault = f"{location} holds {len(shard):,} samples but its count file says {count:,}"
            if not self._skip_uncounted:
                raise UserError(
                    f"{fault}, so some would never be seen; mend or delete the count file and start anew, or go on "
                    "without them with --data.skip_uncounted true"
                )
            log.warning("%s; the rest are left out", fault)
        return shard
