model:
  frames: 4
  clip_pool: 1
  window: 24
data:
  scenes: 5000
  events_per_window: 5
train:
  epochs: 1
  batch_size: 4
  learning_rate: 1.0e-3
  tower_rate: 4
  warmup: 0.1
  precision: fp32
