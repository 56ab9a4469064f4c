train:
  epochs: 5
  learning_rate: 3.0e-6
