limit_words: true
train:
  epochs: 6
  batch_size: 16
  learning_rate: 2.0e-4
