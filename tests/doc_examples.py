"""Reading the Python examples of a Markdown page, and running those that extend `vlp`."""

import json
import re
import runpy
import sys
from contextlib import chdir, contextmanager
from importlib import import_module
from pathlib import Path

import pytest
from helpers import ROOT, history

import vlp
from vlp.data.shapes.samples import Shapes

EXTENDING = ROOT / "docs" / "extending.md"


def examples_under(page, *headings):
    """Return the code of each Python block in these second-level sections of a page."""
    sections = dict(section.split("\n", 1) for section in page.read_text().split("\n## ")[1:])
    return [code for heading in headings for code in re.findall(r"```python\n(.*?)```", sections[heading], re.DOTALL)]


@contextmanager
def added_to_vlp(folder, *examples):
    """Let each example be imported as the file of `vlp` that its first line names, though it is written in `folder`."""
    with pytest.MonkeyPatch.context() as patch:
        added = []
        for code in examples:
            path = Path(code.splitlines()[0].removeprefix("# "))
            (folder / path).parent.mkdir(parents=True, exist_ok=True)
            (folder / path).write_text(code)
            package = import_module(".".join(path.parent.parts))
            patch.setattr(package, "__path__", [*package.__path__, str(folder / path.parent)])
            added.append((package, path.stem))
        try:
            yield
        finally:
            for package, name in added:
                sys.modules.pop(f"{package.__name__}.{name}", None)
                vars(package).pop(name, None)


def check_baseline_data_and_objective(examples, folder):
    """Run the examples of a baseline, a data set and an objective as one program, and check that it used all three."""
    baseline, *program = examples
    (folder / "example.py").write_text("\n".join(program))
    (folder / "pictures").mkdir()
    for sample in Shapes("train", 8):
        sample.media.save(folder / "pictures" / f"{sample.texts[0].text.replace(' ', '_')}.png")
    with added_to_vlp(folder / "added", baseline), chdir(folder):
        runpy.run_path("example.py")
        run = folder / "runs" / "focal"
        assert type(vlp.load(run).network).__module__ == "vlp.models.classic.gated"
    assert history(run)[0] < history(run, "plain")[0]
    predictions = json.loads((run / "predictions" / "val.json").read_text())
    assert predictions
    assert all((folder / "pictures" / record["image_id"]).is_file() for record in predictions)
