"""The arithmetic of a training step, for the log. Recomputed activations and padding are not counted."""

from vlp.data.batch import Batch
from vlp.data.visual import Pixels
from vlp.models.unified import Unified


def training_flops(network: Unified, batch: Batch) -> float:
    """The backward pass costs two forward passes."""
    shape, images = network.blueprint.stack, len(batch.keys)
    tower, parts = _tower_flops_and_parts(network, batch)
    block = 2 * shape.width * (4 * shape.width + 2 * shape.inner_width)
    attention = 4 * shape.width  # for each query and key
    last_layer_and_projector = 2 * shape.width * (2 * shape.width + network.blueprint.visual_width)
    image = parts * ((shape.depth - 1) * (block + attention * parts) + last_layer_and_projector)
    word = shape.depth * (block + attention * (parts + batch.tokens / max(1, batch.pairs)))
    classes = network.blueprint.answers or network.blueprint.limited_words or shape.vocabulary
    target = 2 * shape.width * (classes + shape.width * (not network.blueprint.git))
    return images * tower + 3 * (images * image + batch.tokens * word + batch.targets * target)


def _tower_flops_and_parts(network: Unified, batch: Batch) -> tuple[float, int]:
    if not isinstance(batch.inputs, Pixels):
        return 0, batch.inputs.features.shape[1]
    tower, frames = network.tower, batch.inputs.values.shape[1]
    assert tower is not None
    cells = tower.cells(frames) if batch.inputs.cells is None else batch.inputs.cells.shape[1]
    share = cells / tower.cells(frames) if tower.skips_patches(frames) else 1
    return frames * tower.shape.flops * share * (1 if tower.frozen else 3), frames * (tower.shape.extra + cells)
