"""Caption scoring and the self-critical reward, side by side with `pycocoevalcap`.

VLP_TEST_DATA=FOLDER python benchmarks/scoring.py
"""

import json
import os
import random
import subprocess
import sys
from collections import defaultdict
from collections.abc import Callable
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from time import perf_counter
from typing import Any

from measure import compare
from pycocoevalcap.cider.cider import Cider

from vlp.metrics.cider import CiderReward
from vlp.metrics.ptb import tokenize

REPEATS = 3
BATCHES = 9
SAMPLES = 5

PEER_COMMAND = """
import collections, json, sys
from pycocoevalcap.bleu.bleu import Bleu
from pycocoevalcap.cider.cider import Cider
from pycocoevalcap.rouge.rouge import Rouge
from pycocoevalcap.tokenizer.ptbtokenizer import PTBTokenizer

results = {result["image_id"]: [result] for result in json.load(open(sys.argv[1]))}
references = collections.defaultdict(list)
for annotation in json.load(open(sys.argv[2]))["annotations"]:
    references[annotation["image_id"]].append(annotation)
pair = [PTBTokenizer().tokenize(captions) for captions in ({id_: references[id_] for id_ in results}, results)]
bleu = Bleu(4).compute_score(*pair, verbose=0)[0]
print(json.dumps([100 * score for score in (*bleu, Rouge().compute_score(*pair)[0], Cider().compute_score(*pair)[0])]))
"""


def timed(work: Callable[[], Any]) -> tuple[float, Any]:
    start = perf_counter()
    result = work()
    return perf_counter() - start, result


def printed_json(*command: str | Path) -> Any:
    return json.loads(subprocess.run(command, capture_output=True, check=True).stdout)


def whole_command(results: Path, references: Path) -> None:
    """Each side is a fresh process, from reading the files to printing the scores."""
    vlp = Path(sys.executable).with_name("vlp")
    seconds = []
    for _ in range(REPEATS):
        our_time, ours = timed(lambda: printed_json(vlp, "score", "captions", results, references, "--json"))
        peer_time, peers = timed(lambda: printed_json(sys.executable, "-c", PEER_COMMAND, results, references))
        seconds.append((our_time, peer_time))
    compare("`vlp score captions`, against pycocoevalcap (images)", 5000, *zip(*seconds, strict=True))
    print(f"  largest difference in a score: {max(abs(a - b) for a, b in zip(ours.values(), peers, strict=True)):.1e}")


def reward(captions: dict[int, list[str]], images: int) -> None:
    """Our time includes tokenising; the peer is handed tokens. Each batch is new to both."""
    cider_reward, rng, seconds = CiderReward(captions.values()), random.Random(images), []
    for _ in range(BATCHES):
        ids = rng.sample(sorted(captions), images)
        truths = [captions[id_] for id_ in ids]
        samples = [[varied(captions[id_], rng) for _ in range(SAMPLES)] for id_ in ids]
        our_time, _ = timed(partial(cider_reward, samples, [[True] * SAMPLES] * images, truths))
        peer_time, _ = timed(partial(Cider().compute_score, *peer_batch(samples, truths)))
        seconds.append((our_time, peer_time))
    compare(f"the self-critical reward for {images} images, against its CIDEr", images, *zip(*seconds, strict=True))


def varied(references: list[str], rng: random.Random) -> str:
    """Return something like a model's caption: one of the references, with some words changed for other likely ones."""
    likely, words = " ".join(references).lower().split(), rng.choice(references).lower().split()
    return " ".join(rng.choice(likely) if rng.random() < 0.3 else word for word in words)


def peer_batch(samples: list[list[str]], truths: list[list[str]]) -> tuple[dict[int, list[str]], ...]:
    """The peer takes one candidate an image, so each sample is an image of its own."""
    references = [list(map(tokenize, captions)) for captions in truths for _ in range(SAMPLES)]
    return dict(enumerate(references)), dict(enumerate([tokenize(sample)] for row in samples for sample in row))


def main() -> None:
    if not os.environ.get("VLP_TEST_DATA"):
        sys.exit("error: set VLP_TEST_DATA to the folder of real data")
    references = Path(os.environ["VLP_TEST_DATA"], "coco", "captions_val2017.json")
    captions, rng = defaultdict(list), random.Random(0)
    for annotation in json.loads(references.read_bytes())["annotations"]:
        captions[annotation["image_id"]].append(annotation["caption"])
    with TemporaryDirectory() as folder:
        results = Path(folder, "results.json")
        results.write_text(json.dumps([{"image_id": id_, "caption": varied(captions[id_], rng)} for id_ in captions]))
        whole_command(results, references)
    reward(captions, 16)


if __name__ == "__main__":
    main()
