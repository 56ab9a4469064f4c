import sys

import pytest

from vlp.errors import UserError
from vlp.metrics.java import meteor, spice

PREDICTIONS = {"b": "A dog runs.", "a": ""}
REFERENCES = {"a": ["A cat sits."], "b": ["a dog runs", "A puppy."]}


@pytest.mark.acceptance  # loading its paraphrase table takes longer than all the other metric tests
def test_meteor_scores_each_image(java):
    overall, per_image = meteor(PREDICTIONS, REFERENCES)
    assert per_image == {"b": 100, "a": 0}
    assert 0 < overall < 100


def test_without_the_extra_the_message_names_it(monkeypatch):
    monkeypatch.setitem(sys.modules, "pycocoevalcap", None)
    with pytest.raises(UserError, match="java-metrics"):
        meteor(PREDICTIONS, REFERENCES)


def test_without_java_the_message_says_so(monkeypatch, tmp_path):
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(UserError, match="METEOR needs Java"):
        meteor(PREDICTIONS, REFERENCES)


@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")  # the peer closes a broken pipe
def test_a_java_that_dies_is_a_message_and_no_hang(monkeypatch, tmp_path):
    (tmp_path / "java").write_text("#!/bin/sh\nexit 1\n")
    (tmp_path / "java").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(UserError, match="stopped"):
        meteor(PREDICTIONS, REFERENCES)


def test_spice_starts_no_download(java, monkeypatch, tmp_path):
    monkeypatch.setattr("pycocoevalcap.spice.get_stanford_models.SPICEDIR", str(tmp_path))
    monkeypatch.delattr("pycocoevalcap.spice.get_stanford_models.urlretrieve")
    with pytest.raises(UserError, match="get_stanford_models"):
        spice(PREDICTIONS, REFERENCES)
