limit_words: true
model:
  frames: 6
data:
  captions_per_image: 10
train:
  epochs: 8
  batch_size: 8
  learning_rate: 2.0e-4
