"""The pointing game on Flickr8k's test images and on shapes, and the metrics' agreement with Flickr8k's experts."""

import argparse
from pathlib import Path

from vlp.cli import main

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("flickr8k", type=Path, help="the data set's folder, with entities.tar.xz")
    parser.add_argument("flickr8k_model")
    parser.add_argument("shapes_model")
    options = parser.parse_args()
    files = {"annotations": "entities.tar.xz", "images": "images", "list": "Flickr_8k.testImages.txt"}
    data = [f"--data.{flag}={options.flickr8k / name}" for flag, name in files.items()]
    main(["evaluate", "pointing", "--model", options.shapes_model])
    for method in ("focused", "parts"):
        main(["evaluate", "pointing", "--model", options.flickr8k_model, "--precision=bf16", "--method", method, *data])
    main(["score", "agreement", str(options.flickr8k)])
