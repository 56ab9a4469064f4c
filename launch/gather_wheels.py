"""Gather the wheels that an offline GPU node lacks. `make wheels` runs this where there is a network.

The node is taken to be Linux on x86-64 with the usual stack: torch, torchvision, transformers, accelerate, timm,
aiohttp and pytest, and all that those need.
"""

import argparse
import re
import subprocess
import sys
import tomllib
from pathlib import Path

# These two would bring torch or numpy with them. Both are pure Python, and DeepSpeed is published only as source.
WITHOUT_DEPENDENCIES = ["deepspeed", "webdataset"]
DEEPSPEED_NEEDS = ["einops", "hjson", "msgpack", "ninja", "py-cpuinfo", "pydantic"]
WITH_DEPENDENCIES = ["av", "braceexpand", "jsonargparse", *DEEPSPEED_NEEDS]
PLATFORMS = ["manylinux_2_28_x86_64", "manylinux2014_x86_64"]


def requirements(names: list[str]) -> list[str]:
    """Return each name with the extras and versions that pyproject.toml gives it, if any."""
    project = tomllib.loads((Path(__file__).parents[1] / "pyproject.toml").read_text())["project"]
    declared = {re.split(r"[^\w.-]", line)[0]: line for line in project["dependencies"]}
    return [declared.get(name, name) for name in names]


def gather(folder: Path, python_version: str) -> None:
    pip = [sys.executable, "-m", "pip"]
    target = [f"--python-version={python_version}", "--only-binary=:all:", *(f"--platform={tag}" for tag in PLATFORMS)]
    subprocess.run([*pip, "download", f"--dest={folder}", *target, *requirements(WITH_DEPENDENCIES)], check=True)
    subprocess.run(
        [*pip, "wheel", f"--wheel-dir={folder}", "--no-deps", *requirements(WITHOUT_DEPENDENCIES)], check=True
    )
    sizes = [wheel.stat().st_size for wheel in folder.glob("*.whl")]
    print(f"{folder} holds {len(sizes)} wheels, {sum(sizes) / 1e6:.1f} MB in all")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("python_version", help="the node's, such as 3.12")
    options = parser.parse_args()
    gather(options.folder, options.python_version)
