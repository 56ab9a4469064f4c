# From scratch, with no download: for the demo and for tests.
tower: vlp_tiny
freeze_tower: false
image_size: 64
pool: 1
bert: null
width: 128
depth: 2
heads: 4
dropout: 0.0
