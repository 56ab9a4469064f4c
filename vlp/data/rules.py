"""The versions of the rules that turn a user's files into samples and splits.

The data's order is a function of the list of samples. So a resumed run reads its data by the rules that it began with.
"""

FIRST_RULES = 1
CURRENT_RULES = 2

DEFAULT_HOLD_OUT = 0.1  # This share of the training images validates, where the data has no validation split.
MAX_HOLD_OUT = 0.9
