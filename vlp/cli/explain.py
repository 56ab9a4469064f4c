"""`vlp explain`"""

import json
import logging
from pathlib import Path

from vlp.cli.models import add_model_flags, load_model, print_result
from vlp.cli.parser import Parser, claimed_page, positive
from vlp.report.explanation import as_record, is_explanation_page, write_explanation

log = logging.getLogger(__name__)


def main(arguments: list[str]) -> None:
    parser = Parser(prog="vlp explain", description="Show where, and when, a model finds each word of a sentence.")
    add = parser.add_argument
    add("file", type=Path, metavar="FILE", help="an image or a clip")
    add("--text", metavar="SENTENCE", help="by default the model's own caption")
    add("--output", type=Path, metavar="PAGE.html", help="by default explanation.html, or with --json none")
    add("--json", action="store_true", help="print {text, words: [{word, x, y}]}; for a clip also time and key_frames")
    add("--method", help="focused (the default) or parts")
    add("--key_frames", type=positive, default=3, metavar="N", help="that sum a clip up (default: %(default)s)")
    add_model_flags(parser)
    flags = parser.parse_args(arguments)
    page = claimed_page(flags, "explanation.html", is_explanation_page)
    explanation = load_model(flags).explain(flags.file, flags.text, flags.method)
    record = as_record(explanation, flags.key_frames)
    if page:
        write_explanation(page, flags.file.name, explanation, flags.key_frames)
        log.info("The page is in %s", page)
    lines = ("\t".join(map(str, word.values())) for word in record["words"])
    print_result(json.dumps(record) if flags.json else "\n".join(lines))
