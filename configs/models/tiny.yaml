# From scratch, with no download: for the demo and for tests.
tower: vlp_tiny
image_size: 64
width: 128
depth: 2
heads: 4
max_tokens: 96
