"""This package reads and writes WebDataset shards.

config.py opens the shards that the flags name. listing.py expands their pattern and counts their samples, and the
`ShardSource` in source.py reads them in the sampler's order. One `Shard` (reader.py) walks the tar's headers (tar.py)
and groups the members into samples (contents.py). A remote shard is fetched by remote.py into a file that a node's
processes share (spool.py), and redact.py keeps its credentials out of messages.

writer.py writes shards, unfinished.py recognises a set that was only partly written, and check.py serves `vlp check`.
"""
