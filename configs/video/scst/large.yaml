train:
  epochs: 5
  learning_rate: 2.0e-6
