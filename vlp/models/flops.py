"""The arithmetic of a training step, for the log. Recomputed activations and padding are not counted."""

from vlp.data.batch import Batch
from vlp.data.media.tensors import Pixels
from vlp.models.network import Network


def training_flops(network: Network, batch: Batch) -> float:
    """The backward pass costs two forward passes."""
    spec, images = network.spec, len(batch.keys)
    tower, parts = _tower_flops_and_parts(network, batch)
    rows = images
    if batch.excerpts:  # a window is read as one part a frame, and each excerpt as a clip
        window, rows = spec.config.window, images + len(batch.excerpts.frames)
        parts = (images * window + batch.excerpts.frames.numel() * parts // window) // rows
    width, classes = spec.stack.width, spec.answers or spec.limited_words or spec.stack.vocabulary
    head = batch.targets * 2 * width * (classes + width * (not spec.git))
    return images * tower + 3 * (network.flops(rows, parts, batch.tokens, batch.pairs) + head)


def _tower_flops_and_parts(network: Network, batch: Batch) -> tuple[float, int]:
    if not isinstance(batch.inputs, Pixels):
        return 0, batch.inputs.features.shape[1]
    tower, frames = network.tower, batch.inputs.values.shape[1]
    assert tower is not None
    cells = tower.cells(frames) if batch.inputs.cells is None else batch.inputs.cells.shape[1]
    share = cells / tower.cells(frames) if tower.skips_patches(frames) else 1
    return frames * tower.shape.flops * share * (1 if tower.frozen else 3), frames * (tower.shape.extra + cells)
