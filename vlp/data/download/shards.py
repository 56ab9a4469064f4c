"""Many requests in flight, and a shard for each stretch of links."""

import asyncio
import hashlib
import json
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

import aiohttp

from vlp.data.download.client import TIMED_OUT, UNREACHABLE, Dead, Limits, fetch, open_session
from vlp.data.download.links import Link
from vlp.data.shard_writer import ShardWriter, stats_file, to_jpeg
from vlp.errors import BadSample, UserError
from vlp.system import allow_many_open_files, locked, usable_cores

SUCCESS = "success"
MAX_SILENT_HOSTS = 100  # with no answer from any other; it is then the network that is dead


@dataclass(frozen=True)
class Settings:
    output: Path
    links_per_shard: int = 10_000
    max_side: int = 256
    connections: int = 128
    retries: int = 1
    limits: Limits = Limits()


@dataclass
class _OpenShard:
    writer: ShardWriter
    links: int
    digest: str
    outcomes: Counter[str]


def download(links: Iterable[Link], settings: Settings, advance: Callable[[int], object]) -> Counter[str]:
    """How many links had each outcome, those of earlier runs included. `advance` is told of each few that are done."""
    allow_many_open_files()
    with locked(settings.output), ExitStack() as held:
        return asyncio.run(_Download(settings, advance, held).run(links))


class _Download:
    def __init__(self, settings: Settings, advance: Callable[[int], object], held: ExitStack) -> None:
        self._settings, self._advance, self._held = settings, advance, held
        self._decoders = held.enter_context(ThreadPoolExecutor(usable_cores()))
        self._outcomes: Counter[str] = Counter()
        self._silent_hosts: set[str] = set()

    async def run(self, links: Iterable[Link]) -> Counter[str]:
        connections, jobs = self._settings.connections, self._jobs(iter(links))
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

    def _jobs(self, links: Iterator[Link]) -> Iterator[tuple[_OpenShard, int, Link]]:
        size, folder = self._settings.links_per_shard, self._settings.output
        for number, stretch in enumerate(iter(lambda: list(islice(links, size)), [])):
            digest = hashlib.sha256(json.dumps([self._settings.max_side, stretch]).encode()).hexdigest()[:16]
            tar = folder / f"{number:05d}.tar"
            if earlier := _earlier_outcomes(tar, digest):
                self._outcomes.update(earlier)
                self._advance(len(stretch))
                continue
            writer = ShardWriter(tar)
            self._held.callback(writer.discard)
            shard = _OpenShard(writer, len(stretch), digest, Counter())
            yield from ((shard, key, link) for key, link in enumerate(stretch, number * size))

    async def _work(self, jobs: Iterator[tuple[_OpenShard, int, Link]], session: aiohttp.ClientSession) -> None:
        for shard, key, link in jobs:
            try:
                jpeg, outcome = await self._image(link, session), SUCCESS
                shard.writer.add(key, jpeg, link.caption, {"url": link.url, "key": f"{key:09d}", "status": SUCCESS})
            except Dead as dead:
                outcome = dead.reason
            self._check_network(link, outcome)
            self._note(shard, outcome)

    async def _image(self, link: Link, session: aiohttp.ClientSession) -> bytes:
        if not link.caption:
            raise Dead("no caption")
        body = await self._fetched(link.url, session, self._settings.retries)
        try:
            return await asyncio.wrap_future(self._decoders.submit(to_jpeg, body, self._settings.max_side))
        except BadSample:
            raise Dead("not a readable image") from None

    async def _fetched(self, url: str, session: aiohttp.ClientSession, retries: int) -> bytes:
        try:
            return await fetch(session, url, self._settings.limits)
        except Dead as dead:
            if not (dead.passing and retries):
                raise
        await asyncio.sleep(1)
        return await self._fetched(url, session, retries - 1)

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

    def _note(self, shard: _OpenShard, outcome: str) -> None:
        shard.outcomes[outcome] += 1
        self._advance(1)
        if shard.outcomes.total() == shard.links:
            shard.writer.finish({"count": shard.links, "status_dict": shard.outcomes, "links_digest": shard.digest})
            shard.writer.publish(self._settings.output)
            self._outcomes.update(shard.outcomes)


def _earlier_outcomes(tar: Path, digest: str) -> dict[str, int] | None:
    """None where the shard is still to be made. One with no image at all is tried again."""
    if not tar.exists():
        return None
    try:
        stats = json.loads(stats_file(tar).read_bytes())
    except (FileNotFoundError, ValueError):
        stats = {}
    if stats.get("links_digest") != digest:
        raise UserError(
            f"{tar} was made from other links, or with another --max_side or --samples_per_shard; give the same ones "
            "to go on, or choose another --output"
        )
    return stats["status_dict"] if stats["successes"] else None
