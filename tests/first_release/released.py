"""Open the files that the first release wrote, and ask a model for its results through the documented interface.

`write_files.py` runs the same functions on the first release, so nothing here may use a name that docs/ does not show.
"""

import json
import tarfile
from pathlib import Path

import vlp

FILES = Path(__file__).parent / "files"
SHOWN = ("s21", "s22")


def unpack(folder):
    for archive in sorted(FILES.glob("*.tar.xz")):
        with tarfile.open(archive) as tar:
            tar.extractall(folder, filter="data")


def recorded(name):
    """Return what the first release gave for each of its "models", "runs" or "losses"."""
    return json.loads((FILES / f"{name}.json").read_text())


def losses_of(run):
    """Return the training loss of each of a run's steps."""
    lines = map(json.loads, Path(run, "metrics.jsonl").read_text().splitlines())
    return [line["loss"] for line in lines]


def scored_ids(run):
    """Return the ids of what a finished run was scored on, by split."""
    return {file.stem: _ids(json.loads(file.read_text())) for file in sorted(Path(run).glob("predictions/*.json"))}


def _ids(predictions):
    if isinstance(predictions, dict):
        return sorted(predictions["results"])
    return sorted(record.get("question_id", record.get("image_id")) for record in predictions)


def results_of(folder, media, abilities):
    """Return a model's results on two files, as a flat dictionary. `media` is a pattern such as "images/{}.png"."""
    model = vlp.load(folder, device="cpu")
    files = [media.format(name) for name in SHOWN]
    return dict(_flattened({ability: _ABILITIES[ability](model, files) for ability in abilities}))


def _flattened(value, name=""):
    if not isinstance(value, dict | list | tuple):
        yield name.strip(), value
        return
    for key, item in value.items() if isinstance(value, dict) else enumerate(value):
        yield from _flattened(item, f"{name} {key}")


def _fields(results, *names):
    return [{name: getattr(result, name) for name in names} for result in results]


def _captions(model, files):
    searches = {"as saved": {}, "greedy": {"beam_size": 1, "min_length": 8}}
    return {name: _fields(model.caption(files, **search), "text", "confidence") for name, search in searches.items()}


def _styled_captions(model, files):
    return _fields(model.caption(files, style="positive"), "text", "confidence")


def _saliency(model, files):
    explanation = model.explain(files[0], "a red square")
    return {"peaks": _fields(explanation.peaks, "x", "y", "time"), "timelines": explanation.timelines.tolist()}


def _search_scores(model, files):
    matches = model.find("a red square on the left", Path(files[0]).parent, count=3).matches
    return [{"file": Path(match.file).name, "score": match.score} for match in matches]


def _answers(model, files):
    answers = model.answer(files, ["what colour", "where is it"])
    return [
        {"text": answer.text, "confidence": answer.confidence, "runners_up": list(answer.runners_up)}
        for answer in answers
    ]


def _events(model, files):
    found = model.events(files[0], duration=12)
    given = model.events(files[1], segments=[(0, 5), (4, 11)], duration=12)
    names = ("start", "end", "sentence", "confidence")
    return {"found": _fields(found, *names), "given": _fields(given, *names)}


def _boxes(model, files):
    (caption,) = model.caption(files[0], ground=True)
    regions = {
        "caption": caption.regions,
        "sentence": model.ground(files[1], "a green square on the left"),
        "listed": model.regions(files[0]),
        "named": model.regions(files[1], [(1, 2, 9, 12)]),
    }
    return {name: _fields(found, "phrase", "box", "confidence", "time") for name, found in regions.items()}


_ABILITIES = {
    "captions": _captions,
    "styles": _styled_captions,
    "saliency": _saliency,
    "search": _search_scores,
    "answers": _answers,
    "events": _events,
    "boxes": _boxes,
}
