"""Generation on a toy language, where every sequence's probability can be worked out."""

import itertools
import math
from collections import Counter

import pytest
import torch

from vlp.data.media.tensors import VisualFeatures, whole_boxes
from vlp.generation import Decoding, Vocabulary, generate
from vlp.generation.sampling import top_k

START, END, WORDS = 0, 1, (2, 3, 4)
VOCABULARY = Vocabulary(START, END, unwritable=[START, 5])


def next_log_probs(image, past):
    """Return the log-probabilities of six tokens, which depend at random on the image and on all of the past."""
    return torch.randn(6, generator=torch.Generator().manual_seed(hash((image, *past)) % 2**31)).mul(1.5).log_softmax(0)


def logits(rows):
    return torch.stack([torch.stack([next_log_probs(image, past) for past in pasts]) for image, pasts in rows])


class Pasts:
    """Holds, for each image, its number and the tokens that each of its beams has read."""

    def __init__(self, rows):
        self.rows = rows

    def reorder(self, parents):
        self.rows = [
            (image, [pasts[i] for i in row]) for (image, pasts), row in zip(self.rows, parents.tolist(), strict=True)
        ]

    def keep(self, images):
        self.rows = [self.rows[row] for row in images.tolist()]


class Toy:
    def prefill(self, visual, prompts, beams=1):
        most = max(map(len, prompts))
        filled = [[tuple(prompt) for prompt in row] + [(START,)] * (most - len(row)) for row in prompts]
        rows = list(zip(visual.features.flatten().tolist(), filled, strict=True))
        return Pasts([(image, [past for past in pasts for _ in range(beams)]) for image, pasts in rows]), logits(rows)

    def decode_step(self, state, tokens):
        state.rows = [
            (image, [(*past, token) for past, token in zip(pasts, row, strict=True)])
            for (image, pasts), row in zip(state.rows, tokens.tolist(), strict=True)
        ]
        return logits(state.rows)


def run(images, prompts=None, seeds=None, **decoding):
    visual = VisualFeatures(torch.tensor(list(images)).view(-1, 1, 1), whole_boxes(len(images), 1))
    return generate(Toy(), visual, VOCABULARY, Decoding(**{"max_length": 4} | decoding), prompts, seeds)


def log_prob(image, tokens, prompt=()):
    return sum(
        next_log_probs(image, (START, *prompt, *tokens[:place]))[token].item() for place, token in enumerate(tokens)
    )


def repeats(tokens, size):
    ngrams = [tuple(tokens[start : start + size]) for start in range(len(tokens) - size + 1)]
    return size > 0 and len(set(ngrams)) < len(ngrams)


@pytest.mark.parametrize(("penalty", "least", "no_repeat"), [(0, 0, 0), (1, 1, 0), (0.6, 3, 0), (2, 1, 2), (1, 1, 1)])
def test_beam_search_equals_exhaustive_search(penalty, least, no_repeat):
    sequences = [
        words + (END,) * (length < 4)
        for length in range(least, 5)
        for words in itertools.product(WORDS, repeat=length)
        if not repeats(words, no_repeat)
    ]
    found = run(range(3), beam_size=121, length_penalty=penalty, min_length=least, no_repeat_ngram=no_repeat)
    for image, (hypotheses,) in enumerate(found):
        expected = sorted(sequences, key=lambda tokens: -log_prob(image, tokens) / len(tokens) ** penalty)
        assert [(*beam.tokens, *[END] * beam.ended) for beam in hypotheses[:5]] == expected[:5]
        assert hypotheses[0].confidence == pytest.approx(
            math.exp(log_prob(image, expected[0]) / len(expected[0])), rel=1e-4
        )


def test_one_beam_is_greedy():
    for image, ((found,),) in enumerate(run(range(20), beam_size=1, min_length=0)):
        tokens = []
        while len(tokens) < 4 and END not in tokens:
            tokens.append(1 + int(next_log_probs(image, (START, *tokens))[1:5].argmax()))
        assert found.tokens + [END] * found.ended == tokens


@pytest.mark.parametrize("decoding", [{"beam_size": 1}, {"beam_size": 3}, {"sample": True, "top_p": 0.9}])
def test_a_result_does_not_depend_on_its_batch(decoding):
    together = run(range(20), seeds=range(20), max_length=8, **decoding)
    assert together == [run([image], seeds=[image], max_length=8, **decoding)[0] for image in range(20)]


def test_prompts_of_any_length_share_their_image():
    prompts = [[[2, 3, 4], [], [4]], [[3]]]
    together = run(range(2), prompts, beam_size=2)
    assert together == [
        [run([image], [[prompt]], beam_size=2)[0][0] for prompt in prompts[image]] for image in range(2)
    ]
    best = together[0][0][0]
    assert best.log_prob == pytest.approx(log_prob(0, best.tokens + [END] * best.ended, prompt=[2, 3, 4]), rel=1e-4)


@pytest.mark.parametrize("decoding", [{}, {"temperature": 3.0}, {"top_k": 2}, {"top_p": 0.5}, {"top_k": 1}])
def test_samples_follow_their_distribution(decoding):
    probs, words = (next_log_probs(1, (START,))[2:5] / decoding.get("temperature", 1)).softmax(0).sort(descending=True)
    probs[decoding.get("top_k", 3) :] = 0
    probs[probs.cumsum(0) - probs >= decoding.get("top_p", 1)] = 0
    (groups,) = run([1], [[[]] * 1500], [0], sample=True, max_length=1, **decoding)
    drawn = Counter(found.tokens[0] for (found,) in groups)
    assert [drawn[2 + word] / 1500 for word in words.tolist()] == pytest.approx(
        (probs / probs.sum()).tolist(), abs=0.035
    )
    assert set(drawn) == set((2 + words[probs > 0]).tolist())


@pytest.mark.parametrize("vocabulary_size", [100, 3000, 30522])
def test_top_k_by_blocks_equals_torchs(vocabulary_size):
    log_probs = torch.randn(4, 3, vocabulary_size, generator=torch.Generator().manual_seed(vocabulary_size))
    log_probs[0, :, -1], log_probs[1, :, 64:70] = 9, torch.arange(5.0, 11)
    assert all(map(torch.equal, top_k(log_probs, 6), log_probs.topk(6)))
