"""`vlp score agreement`: each metric's correlation with people's ratings."""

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


def _agreement(options: Namespace) -> None:
    path = options.ratings / "ExpertAnnotations.txt" if options.ratings.is_dir() else options.ratings
    images = read_captions(options.references or path.with_name("Flickr8k.token.txt"))
    rated = read_ratings(path, {image.file: image for image in images})
    captions = {row: one.caption for row, one in enumerate(rated)}
    references = {row: one.image.texts for row, one in enumerate(rated)}
    scores = _of_words(captions, references)
    if options.images or path.with_name("images").is_dir():
        from vlp.tasks.captioning.clipscore import clip_scores

        paths = image_paths(images, {rating.image.id for rating in rated}, options.images or path.with_name("images"))
        files = {row: paths[rating.image.id] for row, rating in enumerate(rated)}
        scores |= {name: list(each.values()) for name, each in clip_scores(captions, references, files).items()}
    else:
        log.warning("left out CLIPScore, which needs --images")
    table = {name: correlations(each, [one.ratings for one in rated]) for name, each in scores.items()}
    lines = (f"{name:<14}{row['spearman']:9.3f}{row['kendall']:9.3f}" for name, row in table.items())
    print(json.dumps(table) if options.json else "\n".join([f"{'Spearman':>23}{'Kendall':>9}", *lines]))


def image_paths(images: Sequence[Captioned], wanted: Collection[int | str], root: Path) -> dict[int | str, Path]:
    """Return the file of each wanted image, by id, or raise if one is missing. No other image's file stands in."""
    found, paths = Folder(root, IMAGE_SUFFIXES).find_all(image.file for image in images), {}
    for image in (image for image in images if image.id in wanted):
        if isinstance(path := found[image.file], BadSample):
            raise path
        paths[image.id] = path
    return paths


def _of_words(captions: Mapping[int, str], references: Mapping[int, Sequence[str]]) -> dict[str, Sequence[float]]:
    """Each caption's scores, such that higher is better."""
    usual = score_captions(captions, references)
    columns = [*smoothed_bleu(usual.bleu_counts).T, *usual.rouge_and_cider.T]
    scores = {name: column.tolist() for name, column in zip(NAMES, columns, strict=True)}
    scores["TER"] = [-rate for rate in ter(captions, references)[1].values()]
    try:
        scores["METEOR"] = list(java.meteor(captions, references)[1].values())
    except UserError as reason:
        log.warning("left out METEOR: %s", reason)
    return scores
