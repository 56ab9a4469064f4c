limit_words: true
data:
  captions_per_image: 3
train:
  epochs: 1
  batch_size: 16
  learning_rate: 3.0e-4
  weight_decay: 0.2
decoding:
  length_penalty: 0.6
