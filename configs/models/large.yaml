tower: vit_large_patch14_clip_quickgelu_224.openai
tower_pretrained: true
freeze_tower: false
image_size: 224
pool: 2
bert: google-bert/bert-large-uncased
lossless: true
dropout: 0.1
