"""Loading is strict: a weight that is missing, unused or of another shape is an error, or is named in the log."""

import pytest
import torch
from helpers import new_model

from vlp.errors import UserError
from vlp.models.weights import load_strictly

NAME = "language_model.blocks.1.mlp.up.weight"


@pytest.fixture
def weights():
    return new_model(seed=1).network.stored_weights()


def test_a_network_gets_its_own_copies_and_keeps_its_head_tied(weights):
    network = new_model().network
    load_strictly(network, weights, "source")
    torch.testing.assert_close(network.stored_weights(), weights, atol=0, rtol=0)
    assert network.get_parameter(NAME).data_ptr() != weights[NAME].data_ptr()
    assert network.lm_head.weight is network.language_model.token_embedding.weight


def test_a_missing_weight_is_refused(weights):
    del weights[NAME]
    with pytest.raises(UserError, match=f"source lacks .*{NAME}"):
        load_strictly(new_model().network, weights, "source", may_be_new=("projector.",))


def test_a_weight_of_another_shape_is_refused(weights):
    with pytest.raises(UserError, match=f"another size: {NAME}"):
        load_strictly(new_model().network, weights | {NAME: weights[NAME].T}, "source")


def test_an_unused_weight_is_refused_even_where_weights_may_be_new(weights):
    with pytest.raises(UserError, match=r"does not use: projector\.adapter"):
        load_strictly(new_model().network, weights | {"projector.adapter": torch.ones(1)}, "source", ("projector.",))


def test_weights_that_may_be_new_keep_their_values_and_are_named_in_the_log(weights, caplog):
    network, names = new_model().network, ("projector.features.weight", "projector.boxes.weight")
    initial = {name: network.get_parameter(name).detach().clone() for name in names}
    del weights[names[0]]
    with caplog.at_level("INFO", "vlp"):
        load_strictly(network, weights | {names[1]: torch.ones(1)}, "source", may_be_new=("projector.",))
    torch.testing.assert_close(dict(network.stored_weights()), dict(weights | initial), atol=0, rtol=0)
    assert all(name in caplog.text for name in names)
