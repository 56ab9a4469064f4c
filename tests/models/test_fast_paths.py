"""Each fast path equals the plain computation."""

import copy

import pytest
import timm
import torch
from helpers import captions_as_text, new_model, random_pixels
from torch.nn import functional
from torch.utils.flop_counter import FlopCounterMode

from vlp.data.batch import Batch
from vlp.data.text.sequences import IGNORE_INDEX
from vlp.kernels.dropout import Dropout
from vlp.models import attention, backbones, linear
from vlp.models.config import ModelConfig
from vlp.models.flops import training_flops

VIT = {
    "tower": "vit_base_patch16_clip_quickgelu_224",
    "tower_options": {"embed_dim": 24, "depth": 2, "patch_size": 8, "num_heads": 2},
}
TEXT = captions_as_text([[[5, 6, 7, 1], [8, 1]], [[9, 10, 11, 1]]])


def with_gradients(output, inputs):
    weights = torch.randn(output.shape, generator=torch.Generator().manual_seed(0))
    return output, torch.autograd.grad((output * weights).sum(), list(inputs))


@pytest.mark.parametrize("limited", [False, True])
@pytest.mark.parametrize("smoothing", [0.0, 0.1])
def test_the_fused_loss(smoothing, limited):
    network = new_model().network
    words = list(range(1, 200, 2)) if limited else list(range(len(network.head.bias)))
    network.limit_words(words if limited else None)
    head, embeddings = network.head, network.stack.words.weight
    hidden, targets = torch.randn(2000, 32, requires_grad=True), torch.randint(len(words), (2000,))
    targets[::7] = IGNORE_INDEX
    logits = head.logits(hidden, embeddings)
    plain = functional.cross_entropy(
        logits[:, words], targets, reduction="none", ignore_index=IGNORE_INDEX, label_smoothing=smoothing
    )
    fused = head.losses(hidden, embeddings, torch.tensor([*words, IGNORE_INDEX])[targets], smoothing)
    inputs = [hidden, embeddings, *head.parameters()]
    torch.testing.assert_close(with_gradients(fused, inputs), with_gradients(plain, inputs), atol=1e-3, rtol=1e-4)
    assert logits.isfinite().sum(dim=1).tolist() == [len(words)] * 2000


@pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="this torch has no oneDNN")
@pytest.mark.parametrize("sizes", [(300, 100), (100, 300)])
def test_the_onednn_linear(sizes, monkeypatch):
    monkeypatch.setattr(linear, "_MKL_IS_SLOW", True)
    inputs = [torch.randn(shape, requires_grad=True) for shape in ((4, 50, sizes[1]), sizes, sizes[:1])]
    fast = linear.linear(*inputs)
    assert "OneDnn" in fast.grad_fn.name()
    torch.testing.assert_close(
        with_gradients(fast, inputs), with_gradients(functional.linear(*inputs), inputs), atol=1e-3, rtol=1e-4
    )


def test_unfused_attention(monkeypatch):
    inputs = [torch.randn(2, 3, length, 8, requires_grad=True) for length in (5, 9, 9)]
    mask = (torch.rand(2, 1, 5, 9) > 0.5).index_fill(3, torch.tensor(0), True)
    fused = with_gradients(attention.attend(*inputs, mask), inputs)
    monkeypatch.setattr(attention, "fused_is_faster", lambda x: False)
    torch.testing.assert_close(with_gradients(attention.attend(*inputs, mask), inputs), fused)


def test_the_quick_gelu_block():
    ours = backbones.create(ModelConfig(**VIT, image_size=32), pretrained=False)
    for block in ours.blocks:
        torch.nn.init.normal_(block.mlp.fc1.bias)
        torch.nn.init.normal_(block.mlp.fc2.bias)
    plain = timm.create_model(VIT["tower"], img_size=32, num_classes=0, **VIT["tower_options"])
    plain.load_state_dict(ours.state_dict())
    images = torch.randn(2, 3, 32, 32)
    torch.testing.assert_close(ours.forward_features(images), plain.forward_features(images))


def test_dropout_keeps_its_share_and_the_mean():
    torch.manual_seed(0)
    dropped = Dropout(0.1)(torch.ones(1001, 333))
    assert (dropped == 0).float().mean() == pytest.approx(0.1, abs=0.002)
    assert dropped.mean() == pytest.approx(1, abs=0.003)
    assert (dropped == 0).float().mean(dim=0).max() < 0.15
    assert Dropout(0.1).eval()(dropped) is dropped


@pytest.mark.parametrize(
    "change", [lambda network: network.recompute_activations(), lambda network: network.compile_blocks("aot_eager")]
)
def test_recomputed_and_compiled_blocks(change):
    plain = new_model(**VIT, pool=2).network.train()
    change(changed := copy.deepcopy(plain))
    pixels = random_pixels(2)._replace(cells=torch.tensor([[0, 3], [1, 2]]))
    with torch._dynamo.error_on_graph_break(True):
        ours, expected = (with_gradients(one(one.see(pixels), TEXT), one.parameters()) for one in (changed, plain))
    torch.testing.assert_close(ours, expected, atol=1e-4, rtol=1e-4)


def test_the_logged_flops_are_near_what_torch_counts():
    network = new_model(**VIT, pool=2).network
    text = captions_as_text([[list(range(5, 21))]] * 2)
    batch = Batch(
        random_pixels(2), text, [0, 1], [], [], range(2), [], pairs=2, tokens=32, targets=32, unknown_tokens=0
    )
    with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH), FlopCounterMode(display=False) as counter:
        network(network.see(batch.inputs), text).sum().backward()
    assert training_flops(network, batch) == pytest.approx(counter.get_total_flops(), rel=0.1)
