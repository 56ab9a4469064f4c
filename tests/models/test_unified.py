"""The unified model's masks, its shared prefix and its KV cache."""

import copy
import math

import pytest
import torch
from helpers import captions_as_text, new_model, random_pixels
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode

from vlp.data.batch import Batch, pack
from vlp.data.media.tensors import VisualFeatures, join, whole_boxes
from vlp.data.text.sequences import IGNORE_INDEX, TokenSequence, prompted_sequence
from vlp.objectives.language_modelling import LanguageModelling
from vlp.tasks.grounding.head import BoxHead
from vlp.tasks.locations.tokens import TaskToken

CAPTIONS = [[[5, 6, 7, 1], [8, 1]], [], [[9, 10, 11, 12, 13, 1]]]


@pytest.fixture(scope="module")
def network():
    network = new_model(tower="test_vit", tower_options={"depth": 1, "patch_size": 8}).network
    torch.nn.init.normal_(network.projector.summary.weight, std=0.1)
    return network


def losses(network, visual, captions):
    text = captions_as_text(captions)
    return network(visual, text)[text.targets != IGNORE_INDEX]


def test_a_shared_prefix_equals_separate_ones(network):
    pixels = random_pixels(3)

    def with_gradient(compute):
        network.zero_grad()
        (found := compute()).sum().backward()
        return found, [parameter.grad.clone() for parameter in network.parameters()]

    def separately():
        pairs = [(row, caption) for row, captions in enumerate(CAPTIONS) for caption in captions]
        return torch.cat(
            [
                losses(network, network.see(pixels._replace(values=pixels.values[[row]])), [[caption]])
                for row, caption in pairs
            ]
        )

    shared = with_gradient(lambda: losses(network, network.see(pixels), CAPTIONS))
    torch.testing.assert_close(shared, with_gradient(separately), atol=1e-4, rtol=1e-4)


@torch.no_grad()
def test_cached_decoding_equals_uncached_when_beams_are_reordered(network):
    visual = network.see(random_pixels(2))
    generator = torch.Generator().manual_seed(0)
    state, logits = network.prefill(visual, [[[0]], [[0]]], beams=3)
    logits, past = logits.expand(-1, 3, -1), torch.zeros(2, 3, 0, dtype=torch.long)
    for _ in range(5):
        tokens = torch.randint(4, 200, (2, 3, 1), generator=generator)
        past = torch.cat([past, tokens], dim=2)
        uncached = losses(network, visual, past.tolist()).view(2, 3, -1)[..., -1:]
        torch.testing.assert_close(-logits.log_softmax(-1).gather(2, tokens), uncached, atol=1e-4, rtol=1e-4)
        parents = torch.randint(3, (2, 3), generator=generator)
        state.reorder(parents)
        past = past.take_along_dim(parents[..., None], dim=1)
        logits = network.decode_step(state, past[..., -1])


def uncached_log_prob(captioner, visual, past, token):
    """Return the log-probability of `token` after `past`, from a pass over that one sequence."""
    return -captioner(visual, pack([[prompted_sequence(past, [token])]]))[0].item()


def assert_generation_equals_uncached_passes(captioner, images, prompts, continuations):
    """Prefill the prompts with two beams each, and then read the `continuations`, swapping the beams at each step."""
    state, logits = captioner.prefill(join(images), prompts, beams=2)
    logits = logits.repeat_interleave(2, dim=1)
    pasts = [[prompt for prompt in row for _ in range(2)] for row in prompts]
    swapped = torch.arange(logits.shape[1]) ^ 1
    for pair in zip(*continuations, strict=True):
        log_probs = logits.log_softmax(dim=2)
        for image, row in enumerate(pasts):
            found = [log_probs[image, beam, pair[beam % 2]].item() for beam in range(len(row))]
            expected = [
                uncached_log_prob(captioner, images[image], past, pair[beam % 2]) for beam, past in enumerate(row)
            ]
            assert all(map(math.isfinite, expected))
            assert found == pytest.approx(expected, abs=1e-4, rel=1e-4)
        state.reorder(swapped.expand(len(images), -1))
        pasts = [[[*row[beam ^ 1], pair[beam % 2]] for beam in range(len(row))] for row in pasts]
        logits = captioner.decode_step(state, torch.tensor(pair).repeat(len(images), len(swapped) // 2))


def regions_of_two_images():
    """Return features with different numbers of regions, so that one prefix is padded."""
    generator = torch.Generator().manual_seed(0)
    images = []
    for count in (3, 7):
        corners = torch.rand(1, count, 2, generator=generator) / 2
        boxes = torch.cat([corners, corners + 0.4], dim=2)
        images.append(VisualFeatures(torch.randn(1, count, 64, generator=generator), boxes))
    return images


@torch.no_grad()
def test_a_prefill_of_uneven_prompts_equals_uncached_passes(network):
    prompts = [[[0, 5, 6, 7, 8], [0], [0, 9]], [[0, 10, 11]]]
    continuations = [range(20, 26), range(30, 36)]  # These are long enough that the cache must grow twice.
    assert_generation_equals_uncached_passes(network, regions_of_two_images(), prompts, continuations)


@torch.no_grad()
def test_a_prefill_with_location_tokens_equals_uncached_passes(network):
    network = copy.deepcopy(network)
    network.set_heads(head := BoxHead(network.spec, timed=False, bins=8))
    for parameter in head.parameters():
        parameter += 0.1 * torch.randn_like(parameter)  # Weights that begin at zero would hide a wrong input.
    task = head.tokens.task(TaskToken.PHRASES)
    box, other_box = head.tokens.encode([0.1, 0.6, 0.2, 0.9]), head.tokens.encode([0.3, 0.8, 0.0, 0.7])
    prompts = [[[0, task, 5, 6, *box, 7], [0, task, 8]], [[0, task, 9, 10, 11]]]
    continuations = [[12, *box, 13, 14, box[0]], [15, *other_box, 16, 17, other_box[0]]]
    assert_generation_equals_uncached_passes(
        network.eval().captioner(), regions_of_two_images(), prompts, continuations
    )


@torch.no_grad()
@pytest.mark.parametrize("bidirectional", [False, True])
def test_only_a_bidirectional_token_sees_later_ones_and_none_sees_another_caption(network, bidirectional):
    visual = network.see(random_pixels(1))

    def read(third):
        other = TokenSequence([0, 20, 21], [1, 1, 1], True)
        text = pack([[other, TokenSequence([0, 5, third, 7], [1] * 4, bidirectional), other]])
        return network.hidden_states(network.projector(visual), text)[:10]

    changed = (read(6) != read(60)).any(dim=1).tolist()
    assert changed == [False] * 3 + [bidirectional] * 2 + [True] * 2 + [False] * 3


@torch.no_grad()
def test_the_text_sees_the_image(network):
    first, second = losses(network, network.see(random_pixels(2)), [[[5, 6]], [[5, 6]]]).view(2, 2)
    assert (first != second).all()


@torch.no_grad()
def test_padded_regions_change_nothing(network):
    regions = [VisualFeatures(torch.randn(1, count, 64), whole_boxes(1, count)) for count in (2, 7)]
    together = losses(network, join(regions), [[[5, 6, 1]], [[7, 1]]])
    torch.testing.assert_close(together[:3], losses(network, regions[0], [[[5, 6, 1]]]))


def test_the_logged_flops_are_near_what_torch_counts():
    options = {"embed_dim": 24, "depth": 2, "patch_size": 8, "num_heads": 2}
    network = new_model(tower="vit_base_patch16_clip_quickgelu_224", tower_options=options, pool=2).network
    text = captions_as_text([[list(range(5, 21))]] * 2)
    batch = Batch(random_pixels(2), text, [0, 1], [], [], range(2), [], pairs=2, tokens=32, targets=32)
    with sdpa_kernel(SDPBackend.MATH), FlopCounterMode(display=False) as counter:
        network(network.see(batch.inputs), text).sum().backward()
    assert LanguageModelling(network).flops(batch) == pytest.approx(counter.get_total_flops(), rel=0.1)
