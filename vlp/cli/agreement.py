"""`vlp score agreement` prints each metric's correlation with people's ratings of captions."""

import json
import logging
from argparse import ArgumentParser, Namespace
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path

from vlp.data.annotations import read_captions
from vlp.data.annotations.ratings import read_ratings
from vlp.data.files import IMAGE_SUFFIXES, Folder
from vlp.data.records import Captioned
from vlp.errors import BadSample, UserError
from vlp.metrics import java
from vlp.metrics.agreement import correlations
from vlp.metrics.bleu import smoothed_bleu
from vlp.metrics.captions import NAMES, score_captions
from vlp.metrics.ter import ter

log = logging.getLogger(__name__)


def add_arguments(parser: ArgumentParser) -> None:
    parser.set_defaults(score=_agreement)
    parser.add_argument("ratings", type=Path, help="Flickr8k's ExpertAnnotations.txt, or its folder")
    parser.add_argument("references", type=Path, nargs="?", help="by default Flickr8k.token.txt, beside it")
    parser.add_argument("--images", type=Path, metavar="DIR", help="for CLIPScore; by default images/, beside it")


def _agreement(flags: Namespace) -> None:
    path = flags.ratings / "ExpertAnnotations.txt" if flags.ratings.is_dir() else flags.ratings
    images = read_captions(flags.references or path.with_name("Flickr8k.token.txt"))
    rated = read_ratings(path, {image.file: image for image in images})
    captions = {row: rating.caption for row, rating in enumerate(rated)}
    references = {row: rating.image.texts for row, rating in enumerate(rated)}
    scores = _text_scores(captions, references)
    if flags.images or path.with_name("images").is_dir():
        from vlp.tasks.captioning.clipscore import clip_scores

        paths = image_paths(images, {rating.image.id for rating in rated}, flags.images or path.with_name("images"))
        files = {row: paths[rating.image.id] for row, rating in enumerate(rated)}
        for name, by_row in clip_scores(captions, references, files).items():
            scores[name] = list(by_row.values())
    else:
        log.warning("left out CLIPScore, which needs --images")
    ratings = [rating.ratings for rating in rated]
    table = {name: correlations(column, ratings) for name, column in scores.items()}
    if flags.json:
        print(json.dumps(table))
        return
    print(f"{'Spearman':>23}{'Kendall':>9}")
    for name, row in table.items():
        print(f"{name:<14}{row['spearman']:9.3f}{row['kendall']:9.3f}")


def image_paths(images: Sequence[Captioned], wanted: Collection[int | str], root: Path) -> dict[int | str, Path]:
    """Return the file of each wanted image, by id, or raise if one is missing. No other image's file stands in."""
    found = Folder(root, IMAGE_SUFFIXES).find_all(image.file for image in images)
    paths = {}
    for image in (image for image in images if image.id in wanted):
        if isinstance(path := found[image.file], BadSample):
            raise path
        paths[image.id] = path
    return paths


def _text_scores(captions: Mapping[int, str], references: Mapping[int, Sequence[str]]) -> dict[str, Sequence[float]]:
    """Return each caption's score on the metrics that need no image, with signs such that higher is better."""
    usual = score_captions(captions, references)
    columns = [*smoothed_bleu(usual.bleu_counts).T, *usual.rouge_and_cider.T]
    scores = {name: column.tolist() for name, column in zip(NAMES, columns, strict=True)}
    scores["TER"] = [-rate for rate in ter(captions, references)[1].values()]
    try:
        scores["METEOR"] = list(java.meteor(captions, references)[1].values())
    except UserError as reason:
        log.warning("left out METEOR: %s", reason)
    return scores
