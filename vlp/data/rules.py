"""The versions of the rules that turn a user's files into samples and splits.

The data's order is a function of the list of samples. So a resumed run reads its data by the rules that it began with.
"""

FIRST_RULES = 1
CURRENT_RULES = 2
