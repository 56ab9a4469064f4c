tower: google/siglip2-base-patch16-384
tower_pretrained: true
freeze_tower: true
image_size: 384
pool: 2
pooling: shuffle
lm: HuggingFaceTB/SmolLM2-360M-Instruct
