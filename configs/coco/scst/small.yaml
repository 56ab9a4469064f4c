train:
  epochs: 2
  learning_rate: 5.0e-5
