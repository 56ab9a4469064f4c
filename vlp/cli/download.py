"""`vlp download` fetches linked images into shards. `pretrain/download.py` runs it too."""

import argparse
import logging
import time
from collections.abc import Callable
from pathlib import Path

from tqdm import tqdm

from vlp.cli.parser import Parser, positive
from vlp.data.download.client import SUCCESS, Limits
from vlp.data.download.links import read_links
from vlp.data.download.shards import Settings, download
from vlp.data.fetching import PRIVATE, is_transient
from vlp.errors import UserError

log = logging.getLogger(__name__)


def main(arguments: list[str]) -> None:
    flags = _parse(arguments)
    limits = Limits(flags.timeout, flags.max_bytes, flags.allow_private)
    settings = Settings(flags.output, flags.samples_per_shard, flags.max_side, flags.connections, flags.retries, limits)
    links = read_links(flags.links, flags.url_column, flags.caption_column)
    if not (total := sum(1 for _ in links)):
        raise UserError(f"{flags.links} has no links in the column that was chosen; give another --url_column")
    with tqdm(total=total, unit=" links", disable=None, leave=False) as bar:
        outcomes = download(links, settings, _lines_for_a_log(total) if bar.disable else bar.update)
    images = outcomes.pop(SUCCESS, 0)
    print(f"{images:,} of {total:,} links gave an image, and {total - images:,} were dead")
    for reason, count in outcomes.most_common():
        print(f"{count:>12,}  {reason}")
    if passing := sum(count for reason, count in outcomes.items() if is_transient(reason)):
        log.info("%s links may be dead only for now; the same command tries them again", f"{passing:,}")
    if not images:
        remedy = "--allow_private follows links into your own network" if outcomes[PRIVATE] else "check the network"
        raise UserError(f"no link in {flags.links} gave an image; {remedy}")


def _parse(arguments: list[str]) -> argparse.Namespace:
    parser = Parser(prog="vlp download", description="Fetch linked images into shards. Run it again to resume.")
    add, usual = parser.add_argument, "(default: %(default)s)"
    add("links", type=Path, help="a TSV with a caption and a URL on each line, as CC3M's and CC12M's are")
    add("--output", type=Path, metavar="DIR", required=True, help="the folder for the shards")
    add("--url_column", metavar="COLUMN", help="its title or its number from 1, where the file leaves it unclear")
    add("--caption_column", metavar="COLUMN", help="its title or its number from 1, where the file leaves it unclear")
    for flag, default, meaning in (
        ("--samples_per_shard", Settings.links_per_shard, "links for each shard, which holds those that are alive"),
        ("--max_side", Settings.max_side, "limit of an image's shorter side"),
        ("--connections", Settings.connections, "requests in flight"),
        ("--max_bytes", Limits.max_bytes, "the most bytes of one reply"),
    ):
        add(flag, type=positive, metavar="N", default=default, help=f"{meaning} {usual}")
    add(
        "--timeout",
        type=float,
        metavar="SECONDS",
        default=Limits.seconds,
        help=f"the time limit of one whole reply {usual}",
    )
    add(
        "--retries",
        type=int,
        choices=range(6),
        default=Settings.retries,
        help=f"how often a transient fault is retried {usual}",
    )
    add("--allow_private", action="store_true", help="also follow links to this machine and to private networks")
    flags = parser.parse_args(arguments)
    if not 0 < flags.timeout < 86400:
        parser.error("--timeout must be above 0 and under a day")
    return flags


def _lines_for_a_log(total: int) -> Callable[[int], None]:
    """Return a function that counts finished links, and logs them once a minute where no bar can be shown."""
    done, last_line = 0, time.monotonic()

    def advance(links: int) -> None:
        nonlocal done, last_line
        done += links
        if time.monotonic() > last_line + 60:
            log.info("%s of %s links", f"{done:,}", f"{total:,}")
            last_line = time.monotonic()

    return advance
