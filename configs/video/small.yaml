limit_words: true
model:
  frames: 6
data:
  captions_per_image: 10
train:
  epochs: 10
  batch_size: 8
  learning_rate: 5.0e-4
  weight_decay: 0.2
