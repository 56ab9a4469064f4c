"""Caption an image with a model that `vlp export --format onnx` wrote: python caption.py FOLDER IMAGE"""

import json
import re
import sys
from pathlib import Path

import numpy as np
from onnxruntime import InferenceSession
from PIL import Image, ImageOps
from tokenizers import Tokenizer

folder = Path(sys.argv[1])
config = json.loads((folder / "config.json").read_bytes())
encoder, decoder = (InferenceSession(folder / f"{name}.onnx") for name in ("encoder", "decoder"))

image = ImageOps.exif_transpose(Image.open(sys.argv[2])).convert("RGB")
size, shorter = config["image_size"], config["resize_to"]
width, height = (shorter * side // min(image.size) for side in image.size) if shorter else (size, size)
left, top = (width - size) // 2, (height - size) // 2
image = image.resize((width, height), config["resample"]).crop((left, top, left + size, top + size))
visual_tokens, summary = encoder.run(None, {"pixels": np.asarray(image)[None, None]})

tokens = config["before_image"] + [-1] * visual_tokens.shape[1] + config["after_image"] + config["prompt"]
past, caption = np.zeros(config["empty_cache"], np.float32), []
while len(caption) < config["max_length"] and tokens != [config["end_token"]]:
    inputs = {"tokens": np.array([tokens]), "visual_tokens": visual_tokens, "summary": summary, "past": past}
    log_probs, past = decoder.run(None, inputs)
    if len(caption) < config["min_length"]:
        log_probs[0, config["end_token"]] = -np.inf
    tokens = [int(log_probs[0].argmax())]
    caption += tokens

text = Tokenizer.from_file(str(folder / "tokenizer.json")).decode(caption).strip()
for pattern, replacement in config["replacements"]:
    text = re.sub(pattern, replacement, text)
print(text)
