"""`vlp compare` prints a table of finished runs, and writes it as a page."""

import json
import logging
from pathlib import Path

from vlp.cli.parser import Parser, claimed_page
from vlp.metrics.comparison import compare
from vlp.report.comparison import as_markdown, is_comparison_page, table_of, write_comparison

log = logging.getLogger(__name__)


def main(arguments: list[str]) -> None:
    parser = Parser(prog="vlp compare", description="Set finished runs side by side, and test each against the first.")
    add = parser.add_argument
    add("runs", nargs="+", type=Path, metavar="RUN")
    add("--split", choices=("val", "test"), help="by default test, if all have it")
    add("--output", type=Path, metavar="PAGE.html", help="by default comparison.html, or with --json none")
    add("--json", action="store_true", help="print one JSON object in place of the table")
    flags = parser.parse_intermixed_args(arguments)
    page = claimed_page(flags, "comparison.html", is_comparison_page)
    comparison = compare(flags.runs, flags.split)
    print(json.dumps(comparison) if flags.json else as_markdown(table_of(comparison)))
    if page:
        write_comparison(page, comparison)
        log.info("The page is in %s", page)
