"""This package turns files into batches.

A `Source` (sample.py) gives the `Sample` at a place in an epoch: a key, an image or clip, and texts. Pretraining reads
its samples from shards/, which download/ can write, and mixture.py mixes several sources. Finetuning reads
annotations/, finds each file (files.py, entries.py), holds some out (splits.py), and may compute a frozen vision
encoder's features once (feature_cache.py). With no data given, built_in.py generates the samples of shapes/.

The sampler says which samples make up each step. The `Loader` reads this rank's share of them, turns their media into
tensors with media/ and their texts into tokens with text/, and packs both into a `Batch`.
"""
