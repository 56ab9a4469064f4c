"""A run starts from the weights that its settings say."""

import logging
from dataclasses import replace

import pytest
from helpers import new_model

from vlp.cli.settings import parse
from vlp.data.media.features import FeatureWidths
from vlp.models.build import adapt_network
from vlp.recipes import coco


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


def test_init_names_the_weights_that_it_cannot_take(caplog):
    source = new_model(frames=2).network
    caplog.set_level(logging.INFO, "vlp")
    caplog.clear()
    adapt_network(source, replace(source.spec.architecture, frames=3))
    assert not caplog.messages
    adapt_network(source, replace(source.spec.architecture, frames=1), FeatureWidths(12))
    unused, new = caplog.messages
    assert set(new.split(": ")[1].split(", ")) == {
        "projector.centre",
        "projector.summary.weight",
        "projector.features.weight",
    }
    assert unused.endswith("does not use: projector.times, its tower")
