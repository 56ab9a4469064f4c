tower: vit_base_patch16_clip_quickgelu_224.openai
tower_pretrained: true
freeze_tower: false
image_size: 224
pool: 2
bert: google-bert/bert-base-uncased
lossless: true
dropout: 0.1
