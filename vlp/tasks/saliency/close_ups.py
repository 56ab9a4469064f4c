"""A ViT's class token as it would be if its last block attended to a single patch."""

from typing import NamedTuple

from timm.models.vision_transformer import Block, VisionTransformer
from torch import Tensor

from vlp.data.media.tensors import Pixels, VisualFeatures
from vlp.models.vision_encoder import VisionEncoder, token_boxes


class CloseUps(NamedTuple):
    usual: VisualFeatures  # This is what the vision encoder gives anyway.
    of_patches: VisualFeatures  # This has one class token for each patch, with that patch's box.
    attention: Tensor  # [images, patches], the attention that the real class token pays to each


def has_close_ups(encoder: VisionEncoder) -> bool:
    vit = encoder.backbone
    is_plain_vit = type(vit) is VisionTransformer and type(vit.blocks[-1]) is Block
    return is_plain_vit and vit.has_class_token and encoder.architecture.shuffled_side == 1


def close_ups(encoder: VisionEncoder, stills: Pixels) -> CloseUps:
    vit, class_tokens = encoder.backbone, encoder.spec.class_tokens
    block, block_inputs = vit.blocks[-1], []
    with block.register_forward_pre_hook(lambda _, inputs: block_inputs.append(inputs[0])):
        usual = encoder(stills)
    (hidden,), attention = block_inputs, block.attn
    query, key, value = attention.qkv(block.norm1(hidden)).unflatten(2, (3, attention.num_heads, -1)).unbind(2)
    scores = (attention.q_norm(query[:, :1]) * attention.k_norm(key)).sum(dim=3).float() * attention.scale
    # Attending to one patch gives exactly that patch's value. The rest is the block's own computation.
    tokens = hidden[:, :1] + block.ls1(attention.proj(attention.norm(value[:, class_tokens:].flatten(2))))
    tokens = vit.norm(tokens + block.ls2(block.mlp(block.norm2(tokens))))
    boxes = token_boxes(encoder.spec, 1, tokens.device)[class_tokens:].expand(len(tokens), -1, -1)
    return CloseUps(usual, VisualFeatures(tokens, boxes), scores.softmax(dim=1).mean(dim=2)[:, class_tokens:])
