data:
  scenes: 40000
train:
  epochs: 1
  batch_size: 32
  learning_rate: 2.0e-3
  precision: fp32
decoding:
  max_length: 64
