"""Every architecture on the same frozen features and passes, beside the nearest images' consensus caption.

The features of `small`'s tower are stored once, as a user's would be, so no run waits for a tower.
"""

import argparse
import json
from pathlib import Path

import numpy as np
import torch
from torch.nn.functional import normalize

import vlp
from vlp.cli import main
from vlp.cli.settings import CONFIGS, parse
from vlp.data.feature_cache import FeatureCache
from vlp.data.loader import Share
from vlp.data.media.sources import by_suffix, present
from vlp.data.media.tensors import as_frames
from vlp.data.splits import Splits
from vlp.distributed.world import World
from vlp.generation import Decoding
from vlp.metrics.captions import score_captions
from vlp.metrics.cider import CiderReward
from vlp.models.build import new_network
from vlp.models.projector import gist
from vlp.objectives.self_critical import TEMPERATURE
from vlp.pretrained import Model
from vlp.recipes import coco, video
from vlp.system import cache_folder

SETS = {  # recipe, annotations, the flag and folder of the media, and passes
    "flickr8k": (coco, "Flickr8k.token.txt", "images", 2),
    "msrvtt": (video, "videodatainfo.json", "videos", 6),
}
NEIGHBOURS = (5, 10, 20, 40)


def architectures(data_set: str) -> list[str]:
    settings = {path.stem: path.read_text() for path in sorted((CONFIGS / "models").glob("*.yaml"))}
    return [
        "unified",
        *(
            name
            for name, text in settings.items()
            if "decoder:" in text and ("encoder:" in text) == (data_set == "msrvtt")
        ),
    ]


def store_features(config: coco.Config, splits: Splits, folder: Path) -> None:
    """An image's class token and cells, with their boxes; or a clip's class token for each frame."""
    model = Model(*new_network(config.model), config.decoding, "small")
    cache = FeatureCache(cache_folder() / "features", 30, model, torch.bfloat16, World.join())
    (partial := folder.with_suffix(".partial")).mkdir(parents=True, exist_ok=True)
    for samples in splits.values():
        for sample in cache.fill(samples, Share(32)):
            visual = present(sample.media)
            if visual.times is None:
                arrays = {"features": visual.features[0].half().numpy(), "boxes": visual.boxes[0].numpy()}
            else:
                arrays = {"features": gist(as_frames(visual, config.model.frames)).half().numpy()}
            np.savez(partial / f"{sample.key}.npz", **arrays)
    partial.rename(folder)


def most_agreed(pool: list[str], reward: CiderReward) -> str:
    return pool[reward([pool], [[True] * len(pool)], [pool]).argmax()]


def with_own_consensus(run: Path, splits: Splits, folder: Path) -> dict[str, float]:
    """CIDEr when a model gets the floor's last step too: of 50 of its samples, the one that most agrees with all."""
    model, reward, scores = vlp.load(run), CiderReward(sample.texts for sample in splits["train"]), {}
    for split in ("val", "test"):
        chosen = {}
        for place, sample in enumerate(splits[split]):
            visual = model.see(model.image_processor(by_suffix(folder / f"{sample.key}.npz")))
            (groups,) = model.search(visual, Decoding(sample=True, temperature=TEMPERATURE), [[[]] * 50], [place])
            chosen[place] = most_agreed([model.tokenizer.decode(best.tokens) for best, *_ in groups], reward)
        scores[split] = score_captions(chosen, dict(enumerate(one.texts for one in splits[split]))).overall["CIDEr"]
    return scores


def consensus(splits: Splits, folder: Path) -> dict[str, dict[str, float]]:
    """Devlin et al. 2015: of the nearest images' captions, the one with the most CIDEr against them all."""

    def vectors(split: str) -> torch.Tensor:
        files = (np.load(folder / f"{sample.key}.npz") for sample in splits[split])
        return torch.tensor(
            np.stack([one["features"][0] if "boxes" in one else one["features"].mean(0) for one in files])
        ).float()

    train, known = splits["train"], vectors("train")
    reward = CiderReward(sample.texts for sample in train)

    def scores(split: str, count: int) -> dict[str, float]:
        likeness = normalize(vectors(split) - known.mean(0)) @ normalize(known - known.mean(0)).T
        chosen = {}
        for place, nearest in enumerate(likeness.topk(count).indices.tolist()):
            pool = [text for neighbour in nearest for text in train[neighbour].texts]
            chosen[place] = most_agreed(pool, reward)
        return score_captions(chosen, {place: sample.texts for place, sample in enumerate(splits[split])}).overall

    by_count = {count: scores("val", count) for count in NEIGHBOURS}
    best = max(by_count, key=lambda count: by_count[count]["CIDEr"])
    return {"neighbours": best, "val": by_count[best], "test": scores("test", best)}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, epilog="Other flags go to `vlp finetune`.")
    parser.add_argument("data", type=Path, help="the folder flickr8k or msrvtt")
    parser.add_argument("output", type=Path)
    parser.add_argument("--only", nargs="*", help="train only these, and print no table")
    options, more = parser.parse_known_args()
    recipe, annotations, media, passes = SETS[options.data.name]
    name, features = recipe.__name__.rpartition(".")[2], options.output / "features"
    flags = ["--config=small", f"--data.annotations={options.data / annotations}", "--train.threads=1"]
    config = parse(recipe.Config, name, "benchmark", [*flags, f"--data.{media}={options.data / media}"])
    splits = config.data.read(training=True)
    if not features.exists():
        store_features(config, splits, features)
        (options.output / "consensus.json").write_text(json.dumps(consensus(splits, features)))
    every = architectures(options.data.name)
    for one in every if options.only is None else options.only:
        chosen = [] if one == "unified" else [f"--architecture={one}"]
        budget = [f"--train.epochs={passes}", "--train.eval_every=100000", "--decoding.beam_size=3"]
        main(
            [
                "finetune",
                name,
                *flags,
                f"--data.{media}={features}",
                *chosen,
                *budget,
                f"--output={options.output / one}",
                *more,
            ]
        )
    if options.only is None:
        main(["compare", *(str(options.output / one) for one in every), f"--output={options.output}/comparison.html"])
        print("consensus:", (options.output / "consensus.json").read_text())
        for one in every if recipe is video else ():
            print(
                f"{one} with its own consensus:", with_own_consensus(options.output / one, splits, features), flush=True
            )
