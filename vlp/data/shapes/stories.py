"""This file makes long clips in which shapes come, move and go, sometimes two at once."""

from collections.abc import Sequence
from dataclasses import dataclass
from random import Random

from PIL import Image

from vlp.data.media.sources import Clip, Media
from vlp.data.records import Event, VideoEvents
from vlp.data.shapes.motion import MovingScene, random_motion
from vlp.data.shapes.scene import Scene


@dataclass(frozen=True)
class LongClip(Clip):
    seconds: float
    acts: tuple[tuple[float, float, MovingScene], ...]  # Each motion follows its start and end in seconds.

    @property
    def duration(self) -> float:
        return self.seconds

    def frames(self, at: Sequence[float], min_side: int | None) -> list[Image.Image]:
        return [self._scene(share * self.seconds).draw() for share in at]

    def _scene(self, now: float) -> Scene:
        things = (act.at((now - start) / (end - start)) for start, end, act in self.acts if start <= now < end)
        return Scene(tuple(things), self.acts[0][2].scene.background)


def told_clip(random: Random, key: str, seconds: tuple[float, float] = (15, 50)) -> tuple[Media, tuple[VideoEvents]]:
    """Return a long clip with its events, which last 4 to 8 seconds.

    One event in four begins before the previous one has ended. Consecutive events differ in colour.
    """
    wanted, start = random.uniform(*seconds), round(random.uniform(0, 2), 2)
    acts: list[tuple[float, float, MovingScene]] = []
    while start + 4 < wanted:
        act, end = random_motion(random), round(start + random.uniform(4, 8), 2)
        if not acts or act.at(0).colour != acts[-1][2].at(0).colour:
            acts.append((start, end, act))
            gap = random.uniform(-1.5, 0) if random.random() < 0.25 else random.uniform(0, 2)
            start = round(end + gap, 2)
    duration = round(max(start, acts[-1][1]), 2)
    events = (
        Event(start, end, f"a {act.at(0).colour} {act.at(0).shape} moves {act.direction}") for start, end, act in acts
    )
    return LongClip(duration, tuple(acts)), (VideoEvents(duration, tuple(events)),)
