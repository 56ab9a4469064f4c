import json
import random

import numpy as np
import pytest
from pycocoevalcap.bleu.bleu import Bleu
from pycocoevalcap.cider.cider import Cider
from pycocoevalcap.rouge.rouge import Rouge

from vlp.errors import UserError
from vlp.metrics.captions import NAMES, score_captions
from vlp.metrics.cider import CiderReward
from vlp.metrics.ptb import tokenize


def sentence(rng, shortest=0):
    """Few words, so that long n-grams repeat and match."""
    return " ".join(rng.choices(["a", "dog", "cat", "runs", "1 1/2"], k=rng.randint(shortest, 9)))


def corpus(seed, images, shortest=0):
    rng = random.Random(seed)
    references = {i: [sentence(rng, shortest) for _ in range(rng.randint(1, 6))] for i in range(images)}
    return {i: sentence(rng, shortest) for i in references}, references


def assert_equal_to_peer(predictions, references, tokenize_all):
    tokens = iter(tokenize_all([text for id_ in predictions for text in (predictions[id_], *references[id_])]))
    candidates, truths = {}, {}
    for id_ in predictions:
        candidates[id_], truths[id_] = [next(tokens)], [next(tokens) for _ in references[id_]]
    bleu, each_bleu = Bleu(4).compute_score(truths, candidates, verbose=0)
    rouge, each_rouge = Rouge().compute_score(truths, candidates)
    cider, each_cider = Cider().compute_score(truths, candidates)

    scores = score_captions(predictions, references)
    per_image = [[scores.per_image[id_][name] for id_ in predictions] for name in NAMES]
    np.testing.assert_allclose(
        [scores.overall[name] for name in NAMES], 100 * np.r_[bleu, rouge, cider], rtol=0, atol=1e-8
    )
    np.testing.assert_allclose(per_image, 100 * np.array([*each_bleu, each_rouge, each_cider]), rtol=0, atol=1e-8)


@pytest.mark.parametrize(("seed", "images"), list(enumerate([1, 1, 2, 2, 3, 10, 50, 200])))
def test_random_corpora_score_as_the_peer_does(seed, images):
    assert_equal_to_peer(*corpus(seed, images), lambda captions: map(tokenize, captions))


def test_a_real_system_scores_as_the_peer_does(real_data, coco_captions, java_tokenize):
    results = json.loads((real_data / "coco/smallcap_val2017_results.json").read_bytes())
    predictions = {result["image_id"]: result["caption"] for result in results if result["image_id"] in coco_captions}
    assert len(predictions) == 608  # the other results are for images outside val2017
    assert_equal_to_peer(predictions, coco_captions, java_tokenize)


def test_peoples_captions_score_as_the_peer_does(coco_captions, java_tokenize):
    predictions = {id_: captions[0] for id_, captions in list(coco_captions.items())[:1500]}
    assert_equal_to_peer(predictions, {id_: coco_captions[id_][1:] for id_ in predictions}, java_tokenize)


def test_empty_predictions_score_nothing():
    scores = score_captions({1: "", 2: " . "}, {1: ["A dog."], 2: ["A cat."]})
    assert scores.overall == dict.fromkeys(NAMES, 0)
    assert scores.intervals() == dict.fromkeys(NAMES, (0, 0))


def test_an_image_without_references_is_named():
    with pytest.raises(UserError, match="for b, c;"):
        score_captions(dict.fromkeys("abc", "a dog"), {"a": ["a dog"], "b": []})


def test_intervals_are_seeded_and_as_wide_as_theory_says():
    scores = score_captions(*corpus(0, 400))
    intervals = scores.intervals()
    assert intervals == scores.intervals() != scores.intervals(seed=1)
    assert all(low < scores.overall[name] < high for name, (low, high) in intervals.items())
    standard_error = np.std([row["CIDEr"] for row in scores.per_image.values()]) / np.sqrt(400)
    assert np.ptp(intervals["CIDEr"]) == pytest.approx(2 * 1.96 * standard_error, rel=0.1)


def test_a_bleu_resample_is_the_corpus_score_of_the_drawn_images():
    predictions, references = corpus(1, 30)
    drawn = dict(enumerate(np.random.default_rng(0).integers(30, size=30)))
    resampled = score_captions(*({n: texts[i] for n, i in drawn.items()} for texts in (predictions, references)))
    low, _ = score_captions(predictions, references).intervals(resamples=1)["BLEU-4"]
    assert low == pytest.approx(resampled.overall["BLEU-4"])


def test_the_reward_is_the_peers_cider_with_an_end_word_and_training_frequencies():
    rng = random.Random(0)
    training = list(corpus(0, 40)[1].values())
    samples = [[sentence(rng) + rng.choice(["", " unseen"]) for _ in range(3)] for _ in training]
    ended = [[rng.random() < 0.5 for _ in row] for row in samples]
    reward = CiderReward(iter(training))(samples[:7], ended[:7], training[:7])

    assert reward.shape == (7, 3)
    truths = {i: [f"{tokenize(text)} END" for text in texts] for i, texts in enumerate(training)}
    for column in range(3):
        candidates = {i: [tokenize(samples[i][column]) + " END" * ended[i][column]] for i in truths}
        np.testing.assert_allclose(reward[:, column], Cider().compute_score(truths, candidates)[1][:7], atol=1e-10)


def test_the_reward_prefers_a_caption_that_ends():
    training = [["A dog runs on the grass."], ["A cat sits on a mat."], ["Two birds fly."]]
    reward = CiderReward(training)([["a dog runs on the grass"] * 2], [[True, False]], training[:1])
    assert reward[0, 0] == pytest.approx(10)
    assert reward[0, 1] < 9.5


def test_the_reward_takes_ngrams_longer_than_any_in_training():
    reward = CiderReward([["dog"], ["cat"]])([["a big brown dog"]], [[True]], [["a big brown dog"]])
    assert reward.item() == pytest.approx(10)
