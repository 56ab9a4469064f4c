"""This package downloads a table of image links and captions into shards, for `vlp download`.

links.py reads the table, and client.py fetches one link. `download` in shards.py keeps many requests in flight and
writes a shard for each run of consecutive links. earlier.py reads what an earlier run left, so that the same command
resumes.
"""
