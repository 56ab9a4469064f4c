train:
  epochs: 1
  learning_rate: 3.0e-5
