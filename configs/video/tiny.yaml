model:
  frames: 4
  clip_pool: 1
data:
  scenes: 16000
train:
  epochs: 1
  batch_size: 16
  learning_rate: 1.0e-3
  tower_rate: 4
  warmup: 0.1
  precision: fp32
