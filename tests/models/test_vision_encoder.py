"""The vision encoder with any timm backbone, and adapting a network to other image sizes and clips."""

from dataclasses import replace

import pytest
import torch
from helpers import captions_as_text, new_model, random_pixels

from vlp.errors import UserError
from vlp.models.build import adapt_network
from vlp.models.config import ModelConfig
from vlp.train.setup import make_trainable

VIT = {"tower": "test_vit", "tower_options": {"patch_size": 8, "depth": 2}}
TEXT = captions_as_text([[[5, 6, 1]], [[7, 1]]])


@pytest.mark.parametrize("tower", ["test_resnet", "test_convnext", "test_efficientnet", "test_vit", "test_mambaout"])
def test_any_timm_backbone_trains_and_ignores_the_rest_of_its_batch(tower):
    network = new_model(tower=tower, image_size=96, pool=2).network.train()
    before, pixels = {name: value.clone() for name, value in network.named_buffers()}, random_pixels(2, 96)
    visual = network.see(pixels)
    network(visual, TEXT).sum().backward()
    encoder = network.vision_encoder
    assert next(encoder.parameters()).grad.abs().sum() > 0
    assert visual.features.shape[1] == visual.boxes.shape[1] == encoder.spec.class_tokens + encoder.pooled_patches(1)
    alone = network.see(pixels._replace(values=pixels.values[:1]))
    torch.testing.assert_close(alone.features, visual.features[:1], atol=1e-4, rtol=1e-4)
    torch.testing.assert_close(dict(network.named_buffers()), before)


@torch.no_grad()
@pytest.mark.parametrize("pool", [1, 2])
def test_keeping_every_patch_equals_dropping_none(pool):
    encoder, pixels = new_model(**VIT, pool=pool).network.vision_encoder, random_pixels(2)
    every = torch.arange(encoder.pooled_patches(1)).expand(2, -1)
    torch.testing.assert_close(encoder(pixels._replace(kept_patches=every)), encoder(pixels))


@torch.no_grad()
def test_a_vit_never_sees_a_dropped_patch():
    encoder, pixels = (
        new_model(**VIT, pool=2).network.vision_encoder,
        random_pixels(1)._replace(kept_patches=torch.tensor([[0, 3]])),
    )
    seen = encoder(pixels)
    assert seen.boxes.tolist() == [[[0, 0, 1, 1], [0, 0, 0.5, 0.5], [0.5, 0.5, 1, 1]]]
    pixels.values[:, :, :16, 16:] = 0  # This is the top right.
    assert torch.equal(encoder(pixels).features, seen.features)
    pixels.values[:, :, 16:, 16:] = 0
    assert not torch.equal(encoder(pixels).features, seen.features)


def test_a_frozen_vision_encoder_gets_no_gradient():
    network = new_model(**VIT).network
    make_trainable(network, ModelConfig(freeze_tower=True))
    network.train()
    assert not network.see(random_pixels(2)).features.requires_grad
    assert not network.vision_encoder.backbone.training


@torch.no_grad()
def test_a_larger_image_size_keeps_the_weights():
    small = new_model(**VIT).network
    large = adapt_network(small, replace(small.spec.architecture, image_size=64)).eval()
    assert large.see(random_pixels(1, 64)).features.shape[1] == 1 + 8 * 8
    changed = [name for name, value in small.state_dict().items() if not torch.equal(value, large.state_dict()[name])]
    assert changed == ["vision_encoder.backbone.pos_embed"]


@torch.no_grad()
def test_a_new_video_model_is_still_the_image_model_on_an_image():
    image_model = new_model(**VIT).network
    video_model, pixels = (
        adapt_network(image_model, replace(image_model.spec.architecture, frames=4)).eval(),
        random_pixels(2),
    )
    assert torch.equal(video_model(video_model.see(pixels), TEXT), image_model(image_model.see(pixels), TEXT))


@torch.no_grad()
def test_only_the_time_embedding_tells_the_order_of_frames():
    network, clip = new_model(frames=4).network, random_pixels(2, frames=4)

    def difference_backwards():
        forwards, backwards = (
            network(network.see(pixels), TEXT) for pixels in (clip, clip._replace(values=clip.values.flip(1)))
        )
        return (forwards - backwards).abs().max()

    assert difference_backwards() < 1e-5
    network.projector.times.normal_()
    assert difference_backwards() > 1e-3


def test_what_the_weights_fix_cannot_be_changed():
    network = new_model().network
    with pytest.raises(UserError, match=r"--model\.depth"):
        adapt_network(network, replace(network.spec.architecture, depth=5))
