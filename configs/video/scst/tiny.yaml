train:
  epochs: 1
  learning_rate: 5.0e-5
