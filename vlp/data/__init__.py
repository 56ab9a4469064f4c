"""From files to batches: shards, annotations, images, text and the order they come in."""
