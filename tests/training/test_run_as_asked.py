"""A run uses the weights, the samples' distribution and the negatives that its settings say."""

import json
import logging
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from helpers import SMALL_MODEL, new_baseline, new_model, random_pixels, random_visual, rewound

from vlp.cli.settings import parse
from vlp.data.media.features import FeatureWidths
from vlp.models.build import adapted
from vlp.objectives import self_critical
from vlp.recipes import coco
from vlp.train.setup import contrastive_identity


@pytest.mark.parametrize(
    ("flags", "pretrained"),
    [
        ([], False),
        (["--model.tower=resnet18.a1_in1k"], True),
        (["--model.tower=resnet18.a1_in1k", "--model.freeze_tower=true"], True),
        (["--model.tower=resnet18.a1_in1k", "--model.tower_pretrained=false"], False),
    ],
)
def test_a_named_tower_is_pretrained_unless_the_user_says_otherwise(flags, pretrained):
    assert parse(coco.Config, "coco", "vlp", flags).model.tower_pretrained is pretrained


def test_freezing_a_random_tower_is_refused(tmp_path, vlp_command):
    flags = ["--model.tower=resnet18.a1_in1k", "--model.tower_pretrained=false", "--model.freeze_tower=true"]
    error = vlp_command("finetune", "coco", *flags, "--data.scenes=8", "--output", tmp_path, fails=True)
    assert "would keep resnet18.a1_in1k random" in error


def test_a_contrastive_run_resumes_only_with_the_same_negatives(tmp_path, vlp_command):
    flags = ["finetune", "coco", *SMALL_MODEL, "--contrastive=1", "--data.scenes=8", "--train.batch_size=4"]
    flags += ["--train.steps=2", "--train.save_every=1"]
    vlp_command(*flags, "--output", tmp_path / "whole")
    rewound(tmp_path / "whole", tmp_path / "stopped", 1)
    flags += ["--output", tmp_path / "stopped"]
    assert "negatives" in vlp_command(*flags, "--train.micro_batch_size=2", fails=True)
    record = json.loads((path := tmp_path / "stopped/run.json").read_text())  # Version 0.1 recorded no negatives.
    record["settings"] = {name: value for name, value in record["settings"].items() if "negatives" not in name}
    path.write_text(json.dumps(record))
    assert "keep --train.micro_batch_size 64" in vlp_command(*flags, "--train.micro_batch_size=2", fails=True)
    assert "Resuming after step 1" in vlp_command(*flags, "--train.micro_batch_size=4").err


def test_the_negatives_depend_on_the_ranks_only_when_a_step_has_several_micro_batches(tmp_path):
    config = parse(coco.Config, "coco", "vlp", ["--contrastive=1", "--train.batch_size=32", f"--output={tmp_path}"])

    def negatives(ranks, micro_batch_size):
        train = replace(config.train, micro_batch_size=micro_batch_size)
        return contrastive_identity(
            replace(config, train=train), SimpleNamespace(size=ranks, run_on_main_process=lambda work: work())
        )

    assert negatives(1, 32) == negatives(4, 8) != negatives(2, 8) != negatives(1, 16)


def test_init_names_the_weights_that_it_cannot_take(caplog, monkeypatch):
    monkeypatch.setattr(logging.getLogger("vlp"), "propagate", True)
    source = new_model(frames=2).network
    adapted(source, replace(source.spec.config, frames=3))
    assert not caplog.messages
    adapted(source, replace(source.spec.config, frames=1), FeatureWidths(12))
    new, unused = caplog.messages
    assert set(new.split(": ")[1].split(", ")) == {"projector.centre", "projector.summary", "projector.features.weight"}
    assert unused.endswith("does not use: projector.times, its tower")


@pytest.mark.parametrize("architecture", [None, "show_and_tell"])
def test_self_critical_training_differentiates_the_distribution_that_it_samples(architecture, monkeypatch):
    model = new_baseline(architecture) if architecture else new_model()
    inputs = random_visual(1, 8) if architecture else random_pixels(1)
    model.network.head.bias.data.normal_()[model.vocabulary.unwritable] = 3
    objective = self_critical.SelfCritical(model.network, model.tokenizer, model.vocabulary, [("red",)], 2, 1).train()
    drawn, search = [], self_critical.search
    monkeypatch.setattr(self_critical, "search", lambda *given: drawn.extend(found := search(*given)) or found)
    monkeypatch.setattr(objective, "_reward", lambda *_: np.array([[1.0, 0.0]]))
    batch = SimpleNamespace(inputs=inputs, text=SimpleNamespace(tokens=torch.zeros(1)), texts=[("red",)], seeds=[0])
    loss = objective(batch)["loss"]

    state = model.network.start(model.see(inputs), 1)
    logits = model.network.step(state, torch.tensor([[model.vocabulary.start]]))[0, 0] / self_critical.TEMPERATURE
    log_probs = logits.index_fill(0, torch.tensor(model.vocabulary.unwritable), -torch.inf).log_softmax(dim=0)
    better, worse = (best.tokens[0] for (best,) in drawn[0])
    assert better != worse
    assert loss.item() == pytest.approx((log_probs[worse] - log_probs[better]).item(), abs=1e-4)
    loss.backward()
    assert model.network.head.bias.grad[better] == pytest.approx(-1 / self_critical.TEMPERATURE, abs=1e-4)
