"""`vlp evaluate pointing`"""

import json
from pathlib import Path
from typing import get_args

from tqdm import tqdm

from vlp.cli.models import add_model_flags, load_model
from vlp.cli.parser import Parser
from vlp.data.shapes.samples import Shapes, grounded_scene
from vlp.tasks.grounding.entries import entity_entries
from vlp.tasks.saliency.evaluation import score_pointing
from vlp.tasks.saliency.inference import Method


def main(arguments: list[str]) -> None:
    parser = Parser(prog="vlp evaluate pointing", description="Score saliency against boxes; by default on shapes.")
    add = parser.add_argument
    add("--data.annotations", dest="entities", type=Path, help="Flickr30k Entities, as a folder or an archive")
    add("--data.images", dest="images", type=Path, metavar="DIR")
    add("--data.list", dest="names", type=Path, metavar="FILE", help="the images to score, one a line; by default all")
    add("--method", choices=get_args(Method), help="default: focused")
    add_model_flags(parser)
    flags = parser.parse_args(arguments)
    if any(given := (flags.entities, flags.images, flags.names)) and not all(given[:2]):
        parser.error("give both --data.annotations and --data.images")
    entries = entity_entries(*given) if flags.entities else []
    if missing := [entry.missing for entry in entries if entry.missing]:
        parser.error(f"{len(missing):,} images are missing ({missing[0]}); name the images to score with --data.list")
    samples = [entry.sample for entry in entries] or Shapes("test", 200, grounded_scene)
    scores = score_pointing(load_model(flags), tqdm(samples, disable=None, leave=False), flags.method)
    print(json.dumps(scores))
