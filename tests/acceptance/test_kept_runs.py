"""Kept acceptance runs serve only the code that made them."""

import pytest
from helpers import code_fingerprint


@pytest.mark.parametrize(
    "name", ["vlp/train/loop.py", "vlp/report/page.html", "configs/vqa/tiny.yaml", "finetune/vqa.py", "benchmarks/a.py"]
)
def test_any_change_to_the_code_changes_the_folder_of_kept_runs(tmp_path, name):
    (tmp_path / name).parent.mkdir(parents=True)
    (tmp_path / name).write_text("before")
    before = code_fingerprint(tmp_path)
    for unrelated in ("docs/results.md", "vlp/__pycache__/errors.pyc"):
        (tmp_path / unrelated).parent.mkdir(parents=True)
        (tmp_path / unrelated).write_text("unrelated")
    assert code_fingerprint(tmp_path) == before
    (tmp_path / name).write_text("after")
    assert code_fingerprint(tmp_path) != before
