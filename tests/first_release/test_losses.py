"""From the same weights and with dropout off, 50 steps of each recipe give the first release's losses."""

import pytest
from commands import FIFTY_STEPS, TRAININGS
from released import losses_of, recorded

pytestmark = [pytest.mark.acceptance, pytest.mark.usefixtures("released_files")]


@pytest.mark.parametrize("name", TRAININGS)
def test_fifty_steps_give_the_same_losses(name, vlp_command):
    run = f"runs/fifty_steps_{name}"
    vlp_command(*TRAININGS[name].split(), *FIFTY_STEPS.split(), f"--output={run}")
    assert losses_of(run) == pytest.approx(recorded("losses")[name], abs=1e-3)
