import json
import shutil
from collections import defaultdict

import pytest


@pytest.fixture(scope="session")
def java():
    if shutil.which("java") is None:
        pytest.skip("pycocoevalcap's tokenizer and METEOR need Java")


@pytest.fixture(scope="session")
def java_tokenize(java):
    """The benchmark's own tokenizer, from a list of captions to a list."""
    from pycocoevalcap.tokenizer.ptbtokenizer import PTBTokenizer

    return lambda captions: PTBTokenizer().tokenize({0: [{"caption": caption} for caption in captions]})[0]


@pytest.fixture(scope="session")
def coco_captions(real_data):
    captions = defaultdict(list)
    for annotation in json.loads((real_data / "coco/captions_val2017.json").read_bytes())["annotations"]:
        captions[annotation["image_id"]].append(annotation["caption"])
    return dict(captions)
