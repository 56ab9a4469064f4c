"""The gradient of self-critical training."""

from types import SimpleNamespace

import numpy as np
import pytest
import torch
from helpers import new_baseline, new_model, random_pixels, random_visual

from vlp.data.records import CaptionRecord
from vlp.objectives import self_critical


@pytest.mark.parametrize("architecture", [None, "show_and_tell"])
def test_self_critical_training_differentiates_the_distribution_that_it_samples(architecture, monkeypatch):
    model = new_baseline(architecture) if architecture else new_model()
    inputs = random_visual(1, 8) if architecture else random_pixels(1)
    model.network.lm_head.bias.data.normal_()[model.vocabulary.unwritable] = 3
    objective = self_critical.SelfCritical(model.network, model.tokenizer, model.vocabulary, [("red",)], 2, 1).train()
    drawn, generate = [], self_critical.generate
    monkeypatch.setattr(self_critical, "generate", lambda *given: drawn.extend(found := generate(*given)) or found)
    monkeypatch.setattr(objective, "_reward", lambda *_: np.array([[1.0, 0.0]]))
    batch = SimpleNamespace(inputs=inputs, texts=[(CaptionRecord("red"),)], seeds=[0])
    loss = objective(batch)["loss"]

    _, first_logits = model.network.prefill(model.see(inputs), [[[model.vocabulary.start]]])
    logits = first_logits.flatten() / self_critical.TEMPERATURE
    log_probs = logits.index_fill(0, torch.tensor(model.vocabulary.unwritable), -torch.inf).log_softmax(dim=0)
    better, worse = (best.tokens[0] for (best,) in drawn[0])
    assert better != worse
    assert loss.item() == pytest.approx((log_probs[worse] - log_probs[better]).item(), abs=1e-4)
    loss.backward()
    assert model.network.lm_head.bias.grad[better] == pytest.approx(-1 / self_critical.TEMPERATURE, abs=1e-4)
