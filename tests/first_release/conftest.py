import pytest
from released import unpack


@pytest.fixture(scope="session")
def unpacked(tmp_path_factory):
    folder = tmp_path_factory.mktemp("first_release")
    unpack(folder)
    return folder


@pytest.fixture
def released_files(unpacked, monkeypatch):
    """Work in the folder of the first release's files, as its commands did."""
    monkeypatch.chdir(unpacked)
    return unpacked
