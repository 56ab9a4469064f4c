"""What is learned: each is a module that takes a batch and returns summed losses."""
