# No patches are dropped: a frozen tower cannot learn to do without them.
train:
  epochs: 5
  batch_size: 16
  learning_rate: 5.0e-4
decoding:
  length_penalty: 0.6
