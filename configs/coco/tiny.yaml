data:
  scenes: 4000
train:
  epochs: 2
  batch_size: 32
  learning_rate: 7.0e-4
  tower_rate: 4
  precision: fp32
