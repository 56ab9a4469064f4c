"""The fast paths of inference equal the plain ones."""

import pytest
import torch
from helpers import new_model, random_pixels

from vlp.generation.sampling import likeliest
from vlp.kernels import packed
from vlp.models.linear import Linear, linear

pytestmark = pytest.mark.skipif(not packed.AVAILABLE, reason="needs an x86 processor")


@pytest.mark.parametrize(("int8", "error"), [(False, 1e-5), (True, 0.03)])
@pytest.mark.parametrize("rows", [None, slice(128, None), torch.arange(0, 256, 3)])
@pytest.mark.parametrize("activation", [None, "gelu", "silu"])
@torch.no_grad()
def test_packed_layers_equal_plain_ones_and_follow_their_weights(int8, error, rows, activation):
    torch.manual_seed(0)
    layer, x = Linear(192, 256), torch.randn(3, 5, 192) * torch.logspace(-2, 2, 5)[:, None]
    packed.pack_for_inference(layer, int8)
    for _ in range(3):
        plain = linear(x, layer.weight.clone(), layer.bias, rows, activation)
        fast = linear(x, layer.weight, layer.bias, rows, activation)
        assert ((fast - plain).norm(dim=2) / plain.norm(dim=2)).max() < error
        layer.weight.neg_()
    assert packed.PACKED[layer.weight]._kernels


@pytest.mark.skipif(not packed.HAS_BF16, reason="needs bf16")
@torch.no_grad()
def test_no_value_overflows_int8_in_bf16():
    layer, x = Linear(128, 128, bias=False), torch.diag(torch.linspace(1, 2, 128)).bfloat16()
    layer.weight.fill_(1)
    packed.pack_for_inference(layer.bfloat16(), int8=True)
    torch.testing.assert_close(layer(x), x.sum(dim=1, keepdim=True).expand(-1, 128), rtol=0.02, atol=0)


@torch.no_grad()
def test_an_int8_model_is_close_and_no_image_depends_on_its_batch():
    network, pixels = new_model(width=128).network, random_pixels(3)

    def logits(count):
        return network.step(
            network.start(network.see(pixels._replace(values=pixels.values[:count])), 1), torch.zeros(count, 1).long()
        )

    exact = logits(3)
    packed.pack_for_inference(network, int8=True)
    assert 0 < (logits(3) - exact).norm() < 0.05 * exact.norm()
    assert (logits(1) - logits(3)[:1]).norm() < 0.01 * exact[:1].norm()


@pytest.mark.parametrize("words", [100, 3000, 30522])
def test_the_likeliest_words_by_blocks_are_topks(words):
    log_probs = torch.randn(4, 3, words, generator=torch.Generator().manual_seed(words))
    log_probs[0, :, -1], log_probs[1, :, 64:70] = 9, torch.arange(5.0, 11)
    assert all(map(torch.equal, likeliest(log_probs, 6), log_probs.topk(6)))
