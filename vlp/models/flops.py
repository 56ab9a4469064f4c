"""The useful arithmetic of a training step, for the log. Recomputed activations and padding are not counted."""

from vlp.data.media.tensors import Inputs, Pixels
from vlp.models.network import Network

TRAINING_PASSES = 3  # The backward pass costs as much as two forward passes.


def vision_training_flops(network: Network, inputs: Inputs) -> float:
    """Count the vision encoder's work on a batch."""
    if not isinstance(inputs, Pixels):
        return 0
    encoder, frames = network.vision_encoder, inputs.frames
    pictures = inputs.values.shape[:2].numel() if inputs.present is None else int(inputs.present.sum())
    assert encoder is not None
    share = 1.0
    if inputs.kept_patches is not None and encoder.skips_dropped_patches(frames):
        share = inputs.kept_patches.shape[1] / encoder.pooled_patches(frames)
    return pictures * encoder.spec.flops * share * (1 if encoder.frozen else TRAINING_PASSES)


def visual_token_count(network: Network, inputs: Inputs) -> int:
    """Return how many visual tokens each image or clip of a batch has."""
    if not isinstance(inputs, Pixels):
        return inputs.features.shape[1]
    encoder, frames = network.vision_encoder, inputs.frames
    assert encoder is not None
    patches = encoder.pooled_patches(frames) if inputs.kept_patches is None else inputs.kept_patches.shape[1]
    return inputs.values.shape[1] * (encoder.spec.class_tokens + patches)


def lm_head_flops(network: Network) -> int:
    """Count the LM head's forward pass for one target."""
    spec, allowed = network.spec.language_model, network.lm_head.allowed_tokens
    classes = spec.vocabulary_size if allowed is None else len(allowed)
    return 2 * spec.width * (classes + (spec.width if spec.head_transform else 0))
