"""The downloader keeps many requests in flight, and writes a shard for each run of consecutive links."""

import asyncio
import hashlib
import json
from collections import Counter
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import dataclass, field
from itertools import chain, count, islice
from pathlib import Path
from typing import NamedTuple

import aiohttp

from vlp.data.download import earlier
from vlp.data.download.client import SUCCESS, Limits, fetch, may_work_later, open_session
from vlp.data.download.links import Link, LinkTable
from vlp.data.fetching import TIMED_OUT, UNREACHABLE, FetchError, with_retries
from vlp.data.shards.redact import without_signature
from vlp.data.shards.writer import ShardWriter, to_jpeg, write_stats
from vlp.errors import BadSample, UserError
from vlp.system import allow_many_open_files, locked, usable_cores

MAX_SILENT_HOSTS = 100  # If this many hosts in a row do not answer, the network is taken to be down.


@dataclass(frozen=True)
class Settings:
    output: Path
    links_per_shard: int = 10_000
    max_side: int = 256
    connections: int = 128
    retries: int = 1
    limits: Limits = Limits()


class _PlannedShard(NamedTuple):
    """These are the links that one shard is made from, by key."""

    tar: Path
    links: dict[int, Link]
    digest: str


@dataclass
class _OpenShard:
    """This is a shard whose links are being fetched."""

    planned: _PlannedShard
    writer: ShardWriter
    outcomes: Counter[str] = field(default_factory=Counter)
    is_retry: bool = False  # If so, the writer gets only the images that the published shard lacks.
    retry_keys: list[int] = field(default_factory=list)


_Job = tuple[_OpenShard, int]  # A job is one link, given by its shard and its key.


def download(links: LinkTable, settings: Settings, advance: Callable[[int], object]) -> Counter[str]:
    """Download the links into shards, and return how many had each outcome, in earlier runs too.

    `advance` is called with the number of links that are newly done, for a progress bar.
    """
    allow_many_open_files()
    earlier.claim_download_folder(settings.output)
    with locked(settings.output), ExitStack() as held:
        return asyncio.run(_Download(settings, advance, held).run(links))


def _planned_shards(links: LinkTable, settings: Settings) -> Iterator[_PlannedShard]:
    keyed = enumerate(links)
    for number in count():
        by_key = dict(islice(keyed, settings.links_per_shard))
        if not by_key:
            return
        digest = hashlib.sha256(json.dumps([settings.max_side, list(by_key.values())]).encode()).hexdigest()[:16]
        yield _PlannedShard(settings.output / f"{number:05d}.tar", by_key, digest)


class _Download:
    """This is one run of the downloader. Its tasks, one for each connection, draw jobs from one iterator."""

    def __init__(self, settings: Settings, advance: Callable[[int], object], held: ExitStack) -> None:
        self._settings, self._advance, self._held = settings, advance, held
        self._decoders = held.enter_context(ThreadPoolExecutor(usable_cores()))
        self._fetch = with_retries(fetch, pauses=[1] * settings.retries)
        self._outcomes: Counter[str] = Counter()
        self._silent_hosts: set[str] = set()

    async def run(self, links: LinkTable) -> Counter[str]:
        unsettled = self._review(links)
        # New links come first, so that a job with a time limit makes headway before it tries dead links again.
        jobs = chain(self._new_jobs(links), self._retry_jobs(links, unsettled))
        connections = self._settings.connections
        # Names are looked up in these threads. With fewer, slow lookups would use up the time of other links.
        asyncio.get_running_loop().set_default_executor(ThreadPoolExecutor(connections))
        async with open_session(self._settings.limits) as session:
            try:
                async with asyncio.TaskGroup() as tasks:
                    for _ in range(connections):
                        tasks.create_task(self._work(jobs, session))
            except ExceptionGroup as errors:
                raise errors.exceptions[0] from None
        return self._outcomes

    def _review(self, links: LinkTable) -> set[Path]:
        """Check every shard that is already there, and return those with links that deserve another try."""
        unsettled: set[Path] = set()
        if not any(self._settings.output.glob("*.tar")):
            return unsettled
        for tar, by_key, digest in _planned_shards(links, self._settings):
            if not tar.exists():
                continue
            if earlier.is_settled(stats := earlier.read_stats(tar, digest)):
                self._outcomes.update(stats["status_dict"])
                self._advance(len(by_key))
            else:
                unsettled.add(tar)
        return unsettled

    def _new_jobs(self, links: LinkTable) -> Iterator[_Job]:
        for planned in _planned_shards(links, self._settings):
            if not planned.tar.exists():
                shard = _OpenShard(planned, self._writer(planned.tar))
                yield from ((shard, key) for key in planned.links)

    def _retry_jobs(self, links: LinkTable, unsettled: set[Path]) -> Iterator[_Job]:
        for planned in _planned_shards(links, self._settings):
            if planned.tar in unsettled:
                stats = earlier.read_stats(planned.tar, planned.digest)
                keys, outcomes = earlier.left_to_try(planned.tar, stats, planned.links)
                shard = _OpenShard(planned, self._writer(planned.tar), outcomes, is_retry=True)
                self._advance(outcomes.total())
                if not keys:  # The last run was killed between replacing the shard and its count file.
                    self._outcomes.update(_close(shard))
                yield from ((shard, key) for key in sorted(keys))

    def _writer(self, tar: Path) -> ShardWriter:
        writer = ShardWriter(tar)
        self._held.callback(writer.discard)
        return writer

    async def _work(self, jobs: Iterator[_Job], session: aiohttp.ClientSession) -> None:
        for shard, key in jobs:
            link = shard.planned.links[key]
            try:
                jpeg, outcome = await self._image(link, session), SUCCESS
                metadata = {"url": without_signature(link.url), "key": f"{key:09d}", "status": SUCCESS}
                shard.writer.add(key, jpeg, link.caption, metadata)
            except FetchError as error:
                outcome = error.reason
            if not shard.is_retry:  # Hosts that were silent before say nothing about the network.
                self._check_network(link, outcome)
            await self._note(shard, key, outcome)

    async def _image(self, link: Link, session: aiohttp.ClientSession) -> bytes:
        if not link.caption:
            raise FetchError("no caption")
        body = await self._fetch(session, link.url, self._settings.limits)
        try:
            return await asyncio.wrap_future(self._decoders.submit(to_jpeg, body, self._settings.max_side))
        except BadSample:
            raise FetchError("not a readable image") from None

    def _check_network(self, link: Link, outcome: str) -> None:
        if outcome not in (TIMED_OUT, UNREACHABLE):
            self._silent_hosts.clear()
            return
        self._silent_hosts.add(link.url.split("/")[2])
        if len(self._silent_hosts) >= MAX_SILENT_HOSTS:
            raise UserError(
                f"{MAX_SILENT_HOSTS} hosts in a row did not answer, so the network seems to be down; when it is back, "
                "the same command goes on"
            )

    async def _note(self, shard: _OpenShard, key: int, outcome: str) -> None:
        shard.outcomes[outcome] += 1
        if may_work_later(outcome):
            shard.retry_keys.append(key)
        self._advance(1)
        if shard.outcomes.total() == len(shard.planned.links):
            self._outcomes.update(await asyncio.to_thread(_close, shard))


def _close(shard: _OpenShard) -> Counter[str]:
    """Publish a shard whose links have all been tried, and return their outcomes."""
    tar, links, digest = shard.planned
    stats = {"count": len(links), "status_dict": shard.outcomes, "links_digest": digest}
    stats[earlier.RETRY_KEYS] = sorted(shard.retry_keys)
    if shard.is_retry and not shard.writer.samples:
        shard.writer.discard()
        write_stats(tar, shard.outcomes[SUCCESS], stats)
        return shard.outcomes
    if shard.is_retry:
        earlier.copy_samples(tar, shard.writer)
    shard.writer.finish()
    shard.writer.publish(tar.parent, stats)
    return shard.outcomes
