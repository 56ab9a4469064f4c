"""Dense description of real video: MSR-VTT's clips joined into long videos, against equal-length segments.

The bounds are cuts between unrelated clips, so this is far easier than ActivityNet.
"""

import argparse
import json
import random
from collections import defaultdict
from itertools import pairwise
from pathlib import Path
from statistics import fmean

import av
import numpy as np

import vlp
from vlp.cli import main
from vlp.data.annotations import read_captions
from vlp.data.annotations.events import read_events
from vlp.data.records import Captioned
from vlp.metrics.dense import score_dense
from vlp.metrics.java import Meteor

ANNOTATORS = {"train": 20, "val": 2, "test": 2}  # Each annotator takes another of a clip's captions.


def write_videos(msrvtt: Path, folder: Path) -> None:
    """Put every clip once into a video of 3 to 8 clips of its own split."""
    by_split, chance = defaultdict(list), random.Random(0)
    for clip in read_captions(msrvtt / "videodatainfo.json"):
        by_split[clip.split].append(clip)
    folder.mkdir(parents=True, exist_ok=True)
    for split, clips in by_split.items():
        chance.shuffle(clips)
        videos = {}
        while clips:
            size, name = chance.randint(3, 8), f"{split}{len(videos)}"
            chosen, clips = clips[:size], clips[size:]
            videos[name] = chosen, join(chosen, msrvtt / "videos", folder / f"{name}.mp4")
        for number in range(ANNOTATORS[split]):
            records = {
                name: {
                    "duration": ends[-1],
                    "timestamps": list(pairwise(ends)),
                    "sentences": [clip.texts[number] for clip in joined],
                }
                for name, (joined, ends) in videos.items()
            }
            (folder / f"{split}_{number}.json").write_text(json.dumps(records))


def join(clips: list[Captioned], source: Path, target: Path) -> list[int]:
    """Join clips that have one frame a second, and return their bounds in seconds."""
    bounds = [0]
    with av.open(target, "w") as output:
        stream = output.add_stream("h264", rate=1, width=298, height=224, options={"preset": "ultrafast", "g": "12"})
        for clip in clips:
            with av.open(source / f"{clip.file}.mp4") as container:
                frames = [
                    frame.to_ndarray(width=298, height=224, format="yuv420p") for frame in container.decode(video=0)
                ]
            for frame in frames:
                output.mux(stream.encode(av.VideoFrame.from_ndarray(frame, "yuv420p")))
            bounds.append(bounds[-1] + len(frames))
        output.mux(stream.encode())
    return bounds


def equal_segments(run: Path, folder: Path, split: str) -> dict[str, float]:
    """Score the same model's descriptions of segments that have the training events' mean length."""
    usual = fmean(
        event.end - event.start for video in read_events(folder / "train_0.json").values() for event in video.events
    )
    annotators, model, results = [read_events(file) for file in folder.glob(f"{split}_*.json")], vlp.load(run), {}
    for name, video in annotators[0].items():
        bounds = np.linspace(0, video.duration, 1 + max(1, round(video.duration / usual))).tolist()
        results[name] = model.events(folder / f"{name}.mp4", list(pairwise(bounds)))
    return score_dense(
        results, {name: [annotator[name].events for annotator in annotators] for name in results}, Meteor()
    ).overall


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, epilog="Other flags go to `vlp finetune dense`.")
    parser.add_argument("msrvtt", type=Path)
    parser.add_argument("output", type=Path)
    parser.add_argument("--split", choices=("val", "test"), default="test")
    options, flags = parser.parse_known_args()
    videos, run = options.output / "videos", options.output / "run"
    if not videos.exists():
        write_videos(options.msrvtt, videos)
    flags += [f"--data.annotations={videos}/train_*.json", f"--output={run}"]
    flags += [f"--data.{split}_annotations={videos}/{split}_*.json" for split in {"val", options.split}]
    main(["finetune", "dense", *flags])
    scores = {"model": json.loads((run / "scores.json").read_text())[options.split]}
    scores["equal segments"] = equal_segments(run, videos, options.split)
    names = ("F1", "F1@0.5", "F1@0.7", "SODA_c", "CIDEr", "paragraph CIDEr")
    print(json.dumps({system: {name: found[name] for name in names} for system, found in scores.items()}))
