model:
  clip_pool: 1
data:
  scenes: 24000
  captions_per_image: 2
train:
  epochs: 1
  batch_size: 16
  learning_rate: 1.0e-3
  tower_rate: 4
  warmup: 0.1
  precision: fp32
