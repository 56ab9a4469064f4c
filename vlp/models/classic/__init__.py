"""The published captioners, as baselines. A module here that has a `Decoder` is one, and `--model.decoder` names it.

`base.py` has what they all share, and `encoders.py` what they are shown of an image or a clip. A recurrent baseline
extends `recurrent.py` and says only what one step does; `show_and_tell.py` is the shortest. The others extend
`transformer.py`. Each decoder's docstring says where it departs from its paper.
"""

from vlp.errors import UserError
from vlp.models.lookup import submodule
from vlp.models.network import Network


def decoder_named(name: str) -> type[Network]:
    if (module := submodule(__name__, name, having="Decoder")) is None:
        raise UserError(f"--model.decoder: there is no {name!r} in vlp/models/classic; choose one with --architecture")
    return module.Decoder
