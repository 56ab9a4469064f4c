# Real results on a laptop: only the 26 million weights of the language model are trained.
tower: vit_base_patch32_clip_quickgelu_224.openai
tower_pretrained: true
freeze_tower: true
image_size: 224
pool: 2
bert: sentence-transformers/all-MiniLM-L6-v2
lossless: true
dropout: 0.15
