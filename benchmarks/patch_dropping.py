"""Validation loss at equal training time, with patch dropping and pooling and with neither.

The model is one that two cores can train: `base`'s vision encoder, end to end at 128 pixels, under MiniLM.
"""

import argparse
import tempfile
from pathlib import Path

from vlp.cli import main
from vlp.train.logging import read_history

MODEL = ["--config=base", "--model.image_size=128", "--model.bert=sentence-transformers/all-MiniLM-L6-v2"]
# Each image has one caption, as on the web.
TRAINING = [
    "--train.batch_size=16",
    "--train.learning_rate=5e-4",
    "--train.tower_rate=0.02",
    "--train.warmup=0.1",
    "--data.captions_per_image=1",
]
NEITHER = ["--patch_drop=0", "--model.pool=1"]


def train(flags: list[str], steps: int) -> tuple[float, float | None]:
    """Return the seconds of training and the validation loss, which is always taken on every patch."""
    with tempfile.TemporaryDirectory() as folder:
        main(["pretrain", *MODEL, *TRAINING, *flags, f"--train.steps={steps}", f"--output={folder}/run"])
        lines = read_history(Path(folder, "run"))
    return sum(line["seconds"] for line in lines), lines[-1].get("val_loss")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("shards")
    parser.add_argument("val_shards")
    parser.add_argument("--steps", type=int, default=100, help="with neither")
    options = parser.parse_args()
    shards = [f"--data.shards={options.shards}"]
    validated = [*shards, f"--data.val_shards={options.val_shards}", "--data.val_samples=256"]
    budget, loss = train([*validated, *NEITHER], options.steps)
    print(f"neither: {options.steps} steps in {budget:.0f} s, validation loss {loss:.3f}", flush=True)
    steps = int(budget / train(shards, 10)[0] * 10)
    spent, loss = train(validated, steps)
    print(f"both: {steps} steps in {spent:.0f} s, validation loss {loss:.3f}")
