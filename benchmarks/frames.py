"""Eight frames of a video with `read_frames`, against decoding all of it and converting only those eight.

python benchmarks/frames.py [VIDEO...]
"""

import argparse
import tempfile
from functools import partial
from pathlib import Path

import av
import numpy as np
from measure import compare, race
from PIL import Image

from vlp.data.media.video import read_frames

FRACTIONS = [(n + 0.5) / 8 for n in range(8)]
RATE = 25


def write_clip(path: Path, seconds: int, options: dict[str, str]) -> Path:
    """Write H.264 at 640 × 360: a pan over a random texture, with x264's usual keyframe every ten seconds."""
    noise = np.random.default_rng(0).integers(0, 256, (45, 160, 3), dtype=np.uint8)
    texture = np.asarray(Image.fromarray(noise).resize((1280, 360)))
    with av.open(path, "w") as container:
        stream = container.add_stream("libx264", RATE, {"preset": "veryfast", **options}, width=640, height=360)
        for n in range(seconds * RATE):
            container.mux(stream.encode(av.VideoFrame.from_ndarray(texture[:, 2 * n : 2 * n + 640].copy())))
        container.mux(stream.encode())
    return path


def repeat_clip(clip: Path, path: Path, times: int) -> Path:
    """Make a long video by repeating a clip's packets, with no more encoding."""
    with av.open(clip) as source, av.open(path, "w") as container:
        original = source.streams.video[0]
        stream = container.add_stream_from_template(original)
        length = original.duration or 0
        for n in range(times):
            source.seek(0)
            for packet in source.demux(original):
                if packet.pts is not None and packet.dts is not None:  # The last packet only marks the end.
                    packet.pts += n * length
                    packet.dts += n * length
                    packet.stream = stream
                    container.mux(packet)
    return path


def decode_everything(path: Path) -> list[Image.Image]:
    with av.open(path) as container:
        stream = container.streams.video[0]
        kept = {int(fraction * stream.frames) for fraction in FRACTIONS}
        frames = enumerate(container.decode(stream))
        return [frame.to_image(interpolation="BICUBIC") for n, frame in frames if n in kept]


def time_frames(path: Path, repeats: int) -> None:
    jobs = {"ours": partial(read_frames, path, FRACTIONS), "peer": partial(decode_everything, path)}
    times, label = race(jobs, repeats), f"8 frames of {path.stem.replace('-', ' ')}, against decoding it all (videos)"
    compare(label, 1, times["ours"], times["peer"])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("videos", nargs="*", type=Path, help="MP4 or AVI files to measure in place of generated ones")
    videos = parser.parse_args().videos
    for video in videos:
        time_frames(video, repeats=5)
    if not videos:
        with tempfile.TemporaryDirectory() as name:
            piece = write_clip(Path(name, "piece.mp4"), 10, {})
            time_frames(repeat_clip(piece, Path(name, "10-minutes.mp4"), times=60), repeats=2)
            time_frames(write_clip(Path(name, "5-seconds.mp4"), 5, {}), repeats=15)


if __name__ == "__main__":
    main()
