"""What self-critical training and the answer classifier learn from."""

import numpy as np
import pytest
import torch
from helpers import new_model

from vlp.data.loader import Loader, Share, evaluation_loader
from vlp.data.records import CaptionRecord, Question
from vlp.data.sample import ListSource, Sample
from vlp.data.shapes.samples import Shapes
from vlp.objectives.self_critical import SelfCritical
from vlp.tasks.vqa.head import AnswerHead
from vlp.tasks.vqa.inference import answer_batch
from vlp.tasks.vqa.objective import AnswerClassification
from vlp.tasks.vqa.samples import QuestionProcessor


def test_self_critical_training_raises_what_is_rewarded():
    model = new_model()
    model.network.lm_head.limit_to([model.tokenizer.specials.end, *model.tokenizer.encode("a red blue circle square")])
    truths = [("a red circle",), ("blue square",)]
    samples = [
        sample._replace(texts=(CaptionRecord(text),))
        for sample, (text,) in zip(Shapes("train", 2), truths, strict=True)
    ]
    objective = SelfCritical(model.network, model.tokenizer, model.vocabulary, truths, samples=32, max_length=5).train()
    optimizer, rewards = torch.optim.Adam(model.network.parameters(), 1e-3), []
    for (batch,) in Loader(ListSource(samples), model.image_processor, lambda *_: [], 2, Share(2)).steps(0, 80):
        sums = objective(batch)
        sums["loss"].backward()
        optimizer.step()
        optimizer.zero_grad()
        rewards.append(sums["reward"].item() / objective.counts(batch)["reward"])
    assert np.mean(rewards[-5:]) > 2 * np.mean(rewards[:5])


def test_samples_that_all_score_the_same_teach_nothing(monkeypatch):
    model, samples = new_model(), Shapes("train", 2)
    references = [[caption.text for caption in sample.texts] for sample in samples]
    objective = SelfCritical(model.network, model.tokenizer, model.vocabulary, references, 4, 5)
    monkeypatch.setattr(objective, "_reward", lambda *_: np.array([[1.0] * 4, [7.0] * 4]))
    assert (
        objective(next(evaluation_loader(ListSource(samples), model.image_processor, Share(2)).one_epoch()))["loss"]
        == 0
    )


def test_the_classifier_weighs_each_answer_by_its_score():
    model = new_model()
    model.network.set_heads(AnswerHead(model.network.spec, ["red", "pink", "blue"], max_question_tokens=32))
    question = Question(1, "", "what colour?", ("red",) * 7 + ("pink",) * 2 + ("not a class",))
    samples = [Sample(0, Shapes("train", 1)[0].media, (question,))]
    batch = next(
        evaluation_loader(ListSource(samples), model.image_processor, Share(1), QuestionProcessor.of(model)).one_epoch()
    )
    ((answer,),) = answer_batch(model, batch.inputs, [[question.text]])
    probs = dict([answer[:2], *answer.runners_up])
    loss = AnswerClassification(model.network)(batch)["loss"]
    assert loss.item() == pytest.approx(-np.log(probs["red"]) - 0.6 * np.log(probs["pink"]), rel=1e-4)
