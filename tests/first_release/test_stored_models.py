"""Every kind of model that the first release saved gives the results that it gave then."""

import pytest
from commands import MODELS
from released import recorded, results_of

pytestmark = pytest.mark.xdist_group("first_release")


@pytest.mark.parametrize("name", MODELS)
def test_a_stored_model_gives_the_same_results(name, released_files):
    _, media, abilities = MODELS[name]
    assert results_of(f"models/{name}", media, abilities) == pytest.approx(recorded("models")[name], abs=1e-4)
