train:
  epochs: 2
  learning_rate: 4.0e-5
  eval_every: 250
decoding: # the reward has taught it when to stop
  beam_size: 3
  length_penalty: 1.0
