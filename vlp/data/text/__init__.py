"""Text on its way into and out of a model.

A caption is tidied by `cleaning` and turned into tokens by `tokenizer`. A task's text processor then arranges the
tokens with `sequences`, which says what the model reads at each position and what it must predict there. `lengths`
measures the training texts, so that a model's length limits fit them. `plurals` serves whatever looks for nouns.
`lossless` makes the vocabularies that give text back as it was written, and `coverage` counts what another loses.
"""
