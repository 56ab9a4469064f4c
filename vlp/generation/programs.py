"""Many small programs that each wait on the model in turn, run as one batch."""

from collections.abc import Callable, Generator, Mapping, Sequence
from itertools import islice
from typing import Any, TypeVar

import numpy as np
import torch

from vlp.data.media.tensors import VisualFeatures
from vlp.models.captioner import Captioner

Ask = TypeVar("Ask")
Reply = TypeVar("Reply")
Result = TypeVar("Result")
Script = Generator[int, np.ndarray, Result]  # gives a token to read, and gets the probabilities of the next


def in_lockstep(
    tasks: Sequence[Generator[Ask, Reply, Result]], serve: Callable[[dict[int, Ask]], Mapping[int, Reply]]
) -> list[Result]:
    """Each task's result. `serve` answers what all the unfinished ones ask, by their numbers."""
    results = {}
    replies: Mapping[int, Any] = dict.fromkeys(range(len(tasks)))
    while replies:
        asks = {}
        for number, reply in replies.items():
            try:
                asks[number] = tasks[number].send(reply)
            except StopIteration as done:
                results[number] = done.value
        replies = serve(asks) if asks else {}
    return [results[number] for number in range(len(tasks))]


@torch.no_grad()
def follow(model: Captioner, visual: VisualFeatures, scripts: Sequence[Sequence[Script[Result]]]) -> list[list[Result]]:
    """Decode where a script, not a search, chooses each token. An image's scripts share its prefix."""
    width = max(1, *map(len, scripts))
    state = model.start(visual, width)
    places = [(image, slot) for image, own in enumerate(scripts) for slot in range(len(own))]

    def step(asks: dict[int, int]) -> dict[int, np.ndarray]:
        tokens = np.zeros((len(scripts), width), dtype=np.int64)
        for number, token in asks.items():
            tokens[places[number]] = token
        logits = model.step(state, torch.from_numpy(tokens).to(visual.features.device))
        odds = logits.softmax(dim=-1, dtype=torch.float32).cpu().numpy()
        return {number: odds[places[number]] for number in asks}

    results = iter(in_lockstep([script for own in scripts for script in own], step))
    return [list(islice(results, len(own))) for own in scripts]
