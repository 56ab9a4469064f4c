"""From a table of links and captions to shards."""
