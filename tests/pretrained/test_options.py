"""A wrong option of a model's method is refused with the closest right one."""

import pytest
from helpers import encoded, new_model

from vlp.errors import UserError


@pytest.mark.parametrize(
    ("method", "option", "remedy"),
    [
        ("caption", "beam", "did you mean beam_size"),
        ("captions", "includes", "did you mean include"),
        ("stream", "zzz", "choose from beam_size, "),
        ("events", "beam", "did you mean beam_size"),
    ],
)
def test_a_wrong_option_names_the_closest(method, option, remedy):
    with pytest.raises(UserError, match=f"no option '{option}'; {remedy}"):
        getattr(new_model(), method)(encoded(), **{option: 3})
