import os
from pathlib import Path

import pytest


@pytest.fixture(scope="session")
def real_data():
    """The folder of cuts from public data sets, which is not part of the repository."""
    if not os.environ.get("VLP_TEST_DATA"):
        pytest.skip("VLP_TEST_DATA does not name a folder of real data")
    return Path(os.environ["VLP_TEST_DATA"]).resolve()


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    os.environ["VLP_CACHE"] = str(tmp_path_factory.mktemp("cache"))
