"""A recipe from outside the package runs as a command, and may choose its model by an error."""

import json
import math
from dataclasses import replace

import pytest
from helpers import SMALL_MODEL

from vlp.cli.script import run_recipe
from vlp.recipes import coco
from vlp.tasks.results import EvalResult, ScoredPrediction

FLAGS = [*SMALL_MODEL, "--train.steps=4", "--train.batch_size=2", "--train.eval_every=1", "--data.scenes=16"]


@pytest.mark.parametrize(("lower_is_better", "step", "best_shown"), [(True, 3, "error-0"), (False, 2, "error-2")])
def test_the_best_model_and_gallery_follow_the_scores_direction(tmp_path, capfd, lower_is_better, step, best_shown):
    errors = iter([math.nan, 3.0, 1.0, 2.0])

    def evaluate(context, samples):
        scored = [ScoredPrediction(place, f"error-{place}", ["truth"], float(place)) for place in range(3)]
        return EvalResult(scored, [], {"MAE": next(errors, 0.0)})

    recipe = replace(coco.RECIPE, best_by="MAE", evaluate=evaluate, lower_is_better=lower_is_better)
    run_recipe(recipe, coco.Config, [*FLAGS, f"--output={tmp_path}"])
    assert f"Keeping the best model, that of step {step}" in capfd.readouterr().err
    assert json.loads((tmp_path / "run.json").read_text())["finished"]
    best_gallery = (tmp_path / "report.html").read_text().partition(">Best<")[2].partition(">Worst<")[0]
    assert best_shown in best_gallery


def test_a_mistake_is_one_line():
    with pytest.raises(SystemExit, match=r"^error: --train\.batch_size must be at least 1"):
        run_recipe(coco.RECIPE, coco.Config, ["--local_rank=0", "--train.batch_size=0"])
