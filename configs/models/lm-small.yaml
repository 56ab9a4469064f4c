tower: google/siglip2-base-patch16-224
tower_pretrained: true
freeze_tower: true
image_size: 224
pool: 2
pooling: shuffle
lm: HuggingFaceTB/SmolLM2-135M-Instruct
