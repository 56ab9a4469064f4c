"""Every command as users call it, on a usual input and on ten times that, with its peak memory.

The inputs are generated, and the models are trained for a step. To compare two versions, put the other on PYTHONPATH.
"""

import argparse
import json
import os
import random
import shutil
import subprocess
import sys
import time
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

WORDS = [f"word{number}" for number in range(5000)]
VLP = [sys.executable, "-m", "vlp"]


def sentence(length: int = 10) -> str:
    return " ".join(random.choices(WORDS, k=length))


def write_inputs(folder: Path, scale: int) -> None:
    """Write the inputs. At scale 10, the annotations are as large as COCO's and VQA v2's."""
    from frames import repeat_clip, write_clip  # These import torch.
    from photographs import jpegs

    (folder / "photos").mkdir(parents=True)
    pictures, rows = jpegs(640), ["file,caption,question,answer"]
    for number in range(20 * scale):
        (folder / "photos" / f"{number}.jpg").write_bytes(pictures[number % len(pictures)] + bytes(number))
        rows.append(f"photos/{number}.jpg,{sentence()},{sentence(5)},yes")
    (folder / "table.csv").write_text("\n".join(rows))
    repeat_clip(write_clip(folder / "piece.mp4", 2, {}), folder / "long.mp4", 30 * scale)
    images, questions, videos = range(12_000 * scale), range(65_000 * scale), range(500 * scale)
    spans = [[10 * number, 10 * number + 15] for number in range(4)]
    answers = [{"answer": "yes", "answer_confidence": "yes", "answer_id": number} for number in range(10)]
    documents = {
        "captions": {
            "images": [{"id": number, "file_name": f"{number}.jpg"} for number in images],
            "annotations": [{"image_id": number, "caption": sentence()} for number in images for _ in range(5)],
        },
        "captioned": [{"image_id": number, "caption": sentence()} for number in images[: 500 * scale]],
        "answers": {
            "annotations": [
                {"question_id": number, "image_id": number // 5, "answers": answers} for number in questions
            ]
        },
        "answered": [{"question_id": number, "answer": "yes"} for number in questions],
        "events": {
            f"v{number}": {"duration": 60, "timestamps": spans, "sentences": [sentence() for _ in spans]}
            for number in videos
        },
    }
    for name, document in documents.items():
        (folder / f"{name}.json").write_text(json.dumps(document))


def commands(model: Path, scale: int) -> Iterator[tuple[str, list[str]]]:
    """Yield what each command is given, and its arguments. Later commands use the models of earlier ones."""
    count, scenes = 20 * scale, [f"--data.scenes={32 * scale}", "--train.epochs=1", "--decoding.max_length=12"]
    yield f"{count} photographs", ["caption", "photos", f"--model={model}"]
    yield f"{count} photographs", ["shard", "table.csv", "--output=out/shards"]
    yield f"{count} samples", ["check", "out/shards"]
    yield f"{32 * scale} scenes", ["pretrain", *scenes, "--contrastive=1", "--output=out/pretrain"]
    for recipe in ("coco", "video", "vqa", "dense", "ground"):
        yield f"{32 * scale} scenes", ["finetune", recipe, *scenes, f"--output=out/{recipe}"]
    yield f"{count} photographs", ["evaluate", "coco", "--model=out/coco", "--data.annotations=table.csv"]
    yield f"{count} questions", ["answer", "--questions=table.csv", "--model=out/vqa"]
    yield f"{count} photographs", ["search", "a dog", "photos", "--model=out/pretrain"]
    yield f"{60 * scale} seconds of video", ["events", "long.mp4", "--model=out/dense"]
    yield f"{60_000 * scale:,} references", ["score", "captions", "captioned.json", "captions.json", "--subset"]
    yield f"{65_000 * scale:,} questions", ["score", "vqa", "answered.json", "answers.json"]
    yield f"{500 * scale:,} videos", ["score", "dense", "events.json", "events.json", "--no_meteor"]


def cost(command: list[str], folder: Path) -> str:
    began, variables = time.perf_counter(), os.environ | {"VLP_CACHE": str(folder / "out" / "cache")}
    process = subprocess.Popen(command, cwd=folder, env=variables, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    return "failed" if status else f"{time.perf_counter() - began:.1f} s, {usage.ru_maxrss / 1024:,.0f} MB"


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path, help="a captioner")
    parser.add_argument("folder", type=Path, help="for the inputs, which are kept")
    parser.add_argument("--only", nargs="+", help="commands, by their first word")
    options = parser.parse_args()
    model, folders = options.model.resolve(), {scale: options.folder.resolve() / str(scale) for scale in (1, 10)}
    for scale, folder in folders.items():
        if not folder.exists():
            # Another process writes them, since a child's peak memory begins as its parent's.
            with ProcessPoolExecutor(1) as pool:
                pool.submit(write_inputs, folder, scale).result()
        shutil.rmtree(folder / "out", ignore_errors=True)
    once = {
        "import torch, timm": [sys.executable, "-c", "import torch, timm"],
        "vlp --help": [*VLP, "--help"],
        "vlp caption, one photograph": [*VLP, "caption", "photos/0.jpg", f"--model={model}"],
        "vlp explain": [*VLP, "explain", "photos/0.jpg", f"--model={model}", "--json"],
    }
    for name, command in once.items():
        print(f"| `{name}` | | {cost(command, folders[1])} | |", flush=True)
    for (given, small), (_, large) in zip(commands(model, 1), commands(model, 10), strict=True):
        if small[0] in (options.only or small):
            name = " ".join(small[: 2 if small[0] in ("finetune", "evaluate", "score") else 1])
            costs = [
                cost([*VLP, *flags], folder) for flags, folder in zip((small, large), folders.values(), strict=True)
            ]
            print(f"| `vlp {name}` | {given} | {' | '.join(costs)} |", flush=True)
