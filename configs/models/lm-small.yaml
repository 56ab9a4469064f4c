tower: google/siglip2-base-patch16-224
tower_pretrained: true
freeze_tower: true
image_size: 224
pool: 2
pooling: shuffle
clip_pool: 1 # Idefics3, which it is exported as, does not pool a clip more than an image.
lm: HuggingFaceTB/SmolLM2-135M-Instruct
