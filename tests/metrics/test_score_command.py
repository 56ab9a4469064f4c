import json
import subprocess
import sys

import pytest

from vlp.cli import main
from vlp.metrics.captions import NAMES

CAPTIONS = {
    1: "A dog runs on grass.",
    2: "A cat sits on a mat.",
    3: "Two birds fly south today.",
    4: "One red bus goes.",
}
SPLITS = {1: "train", 2: "val", 3: "test", 4: "test"}


@pytest.fixture
def command(tmp_path):
    """The arguments that score perfect captions of some images against references in Karpathy's format."""
    images = [
        {"cocoid": id_, "imgid": id_, "filename": f"{id_}.jpg", "split": SPLITS[id_], "sentences": [{"raw": caption}]}
        for id_, caption in CAPTIONS.items()
    ]
    (tmp_path / "references.json").write_text(json.dumps({"images": images}))

    def arguments(ids, *flags):
        (tmp_path / "results.json").write_text(
            json.dumps([{"image_id": i, "caption": CAPTIONS.get(i, "a")} for i in ids])
        )
        return ["score", "captions", str(tmp_path / "results.json"), str(tmp_path / "references.json"), *flags]

    return arguments


def test_json_is_the_six_scores_and_torch_is_never_imported(command):
    program = "import sys; from vlp.cli import main; main(); assert 'torch' not in sys.modules"
    run = subprocess.run([sys.executable, "-c", program, *command(CAPTIONS, "--json")], capture_output=True, check=True)
    assert json.loads(run.stdout) == pytest.approx(dict.fromkeys(NAMES, 100) | {"CIDEr": 1000})


def test_intervals_and_scores_for_each_image(command, tmp_path, capsys):
    main(command([2, 1, 3, 4], "--intervals", "--per_image", str(tmp_path / "each.json")))
    assert "ROUGE-L  100.00  (100.00 to 100.00)" in capsys.readouterr().out
    first = json.loads((tmp_path / "each.json").read_text())[0]
    assert (first["image_id"], first["caption"], first["CIDEr"]) == (2, CAPTIONS[2], pytest.approx(1000))


@pytest.mark.parametrize(
    ("ids", "flags", "note"),
    [
        ([3, 4], [], "the test split: 2 of the 4 images"),
        ([3, 4], ["--split", "test"], "the test split"),
        ([1, 3, 99], ["--subset"], "unknown to the references: 99; they are left out"),
        ([1, 3], ["--subset"], "scoring 2 of the 4 images; missing: 2, 4"),
    ],
)
def test_scoring_part_of_the_references_is_announced(command, capsys, ids, flags, note):
    main(command(ids, "--json", *flags))
    printed = capsys.readouterr()
    assert note in printed.err
    assert json.loads(printed.out)["CIDEr"] == pytest.approx(1000)


@pytest.mark.parametrize(
    ("ids", "flags", "message"),
    [
        ([3], [], "missing 1 of the 2 images: 4;.*--subset"),
        ([2, 3, 4], [], "missing 1 of the 4 images: 1;"),
        ([2, 3, 4], ["--split", "test"], "another split: 2;"),
        ([3, 4, 4], ["--subset"], "repeated ids: 4;"),
        ([3, 4], ["--splat"], "--splat"),
    ],
)
def test_a_mismatch_is_an_error_that_names_it(command, ids, flags, message):
    with pytest.raises(SystemExit, match=message):
        main(command(ids, *flags))


def test_always_yes_gets_its_known_accuracy(real_data, tmp_path, capsys):
    annotations = real_data / "vqa/val_annotations.json"
    ids = [annotation["question_id"] for annotation in json.loads(annotations.read_bytes())["annotations"]]
    (tmp_path / "yes.json").write_text(json.dumps([{"question_id": id_, "answer": "yes"} for id_ in ids]))
    main(["score", "vqa", str(tmp_path / "yes.json"), str(annotations), "--json"])
    scores = json.loads(capsys.readouterr().out)
    assert scores["accuracy"] == pytest.approx(20.3, abs=0.05)
    assert scores["by_answer_type"]["yes/no"] > 50 > scores["by_question_type"]["how many"]
