"""Published checkpoints under our names. Each module is one family, and is named for its `model_type` in transformers.

A module has a `NAMES` table, which maps the weights in both directions (`names.py`). One that has `load_language_model`
can be a new model's starting point, as `bert.py` is. One that has `read_spec` and `read_weights` is a whole
vision-language model, as `git.py` is.
"""

from vlp.errors import UserError
from vlp.models.convert.hub import PretrainedLanguageModel, quiet_transformers
from vlp.models.lookup import submodule


def load_language_model(name: str) -> PretrainedLanguageModel:
    """Load a language model from a folder or by its hub name, through the converter of its family."""
    try:
        model_type = quiet_transformers().AutoConfig.from_pretrained(name).model_type
        if (family := submodule(__name__, model_type, having="load_language_model")) is None:
            raise UserError(f"--model.bert: {name} is a {model_type} model, not a BERT")
        return family.load_language_model(name)
    except (OSError, ValueError) as error:
        raise UserError(f"--model.bert: cannot load {name}: {str(error).splitlines()[0]}") from None
