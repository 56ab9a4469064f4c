data:
  scenes: 28800
train:
  epochs: 1
  batch_size: 32
  learning_rate: 1.0e-3
  tower_rate: 4 # this tower is new, and has the most to learn
  warmup: 0.1
  precision: fp32
