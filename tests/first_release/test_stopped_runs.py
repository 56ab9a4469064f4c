"""The first release's run folders resume with the same command, on the samples, texts and splits they began with."""

import json
from pathlib import Path

import pytest
from commands import FINISHED_RUN, REGIONS, SIX_STEPS, STOPPED_AFTER, STOPPED_RUNS
from released import losses_of, recorded, results_of, scored_ids

pytestmark = [pytest.mark.xdist_group("first_release"), pytest.mark.usefixtures("released_files")]


def contents(folder):
    return {file: file.read_bytes() for file in Path(folder).rglob("*") if file.is_file()}


@pytest.mark.parametrize("name", STOPPED_RUNS)
def test_a_stopped_run_goes_on_as_it_would_have(name, vlp_command):
    run, expected = Path("runs", name), recorded("runs")[name]
    logged = (run / "metrics.jsonl").read_text()
    assert logged.count("\n") == STOPPED_AFTER

    vlp_command(*STOPPED_RUNS[name].split(), *SIX_STEPS.split(), f"--output={run}")

    # The lines hold timings, so a run that began again would not repeat them.
    assert (run / "metrics.jsonl").read_text().startswith(logged)
    assert losses_of(run) == pytest.approx(expected["losses"], abs=1e-3)
    assert scored_ids(run) == expected["scored"]


def test_a_finished_run_says_so_and_stays_as_it_is(vlp_command):
    before = contents("runs/finished")
    assert "already finished" in vlp_command(*FINISHED_RUN.split(), "--output=runs/finished").err
    assert contents("runs/finished") == before


def test_a_finished_run_is_compared_with_a_new_one(vlp_command):
    vlp_command(*FINISHED_RUN.split(), "--seed=1", "--output=runs/new")
    comparison = json.loads(vlp_command("compare", "runs/finished", "runs/new", "--json").out)
    stored = json.loads(Path("runs/finished/scores.json").read_text())
    assert len(comparison["runs"]) == 2
    assert comparison["runs"][0]["scores"]["CIDEr"] == pytest.approx(stored["test"]["CIDEr"], abs=0.01)


def test_a_checkpoint_loads_as_a_model():
    results = results_of("runs/finished/checkpoints/step-00000006", REGIONS, ["captions"])
    assert results == pytest.approx(recorded("runs")["checkpoint"], abs=1e-4)
