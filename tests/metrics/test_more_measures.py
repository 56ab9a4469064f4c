"""CHAIR, word F1, TER, diversity, CLIPScore, and agreement with people."""

import json

import pytest
import sacrebleu
import torch

from vlp.data.media.images import open_image
from vlp.metrics.agreement import correlations
from vlp.metrics.diversity import score_diversity
from vlp.metrics.objects import chair, coco_objects, word_f1
from vlp.metrics.ter import ter


@pytest.mark.parametrize(
    ("caption", "objects"),
    [
        ("Two women and their puppies.", ["person", "dog"]),
        ("A hot dog beside a teddy bear", ["hot dog", "teddy bear"]),
        ("a baby elephant near a passenger train", ["elephant", "train"]),
        ("a toilet with its seat up", ["toilet"]),
        ("knives and wine glasses on train tracks", ["knife", "wine glass"]),
        ("a catalogue of carpets", []),
    ],
)
def test_which_objects_a_caption_names(caption, objects):
    assert coco_objects(caption) == objects


def test_chair_counts_what_neither_labels_nor_references_have():
    predictions = {1: "a man with a dog and a kite", 2: "a cat"}
    scores, invented = chair(predictions, {1: ["a puppy"], 2: ["a pet"]}, {1: ["person"], 2: ["cat"]})
    assert (scores, invented) == ({"CHAIRs": 50, "CHAIRi": 25}, {1: ["kite"], 2: []})


def test_word_f1():
    predictions = {1: "two buses", 2: "a bus", 3: "a business", 4: "a car"}
    references = {1: ["a road", "A Bus."], 2: ["a car"], 3: ["a bus"], 4: ["a bus"]}
    assert word_f1(predictions, references, ["bus"]) == {"F1 bus": 40}


def test_ter_is_sacrebleus():
    predictions, references = (
        ["a dog runs fast", "on a mat a cat"],
        [["a dog runs", "dogs run"], ["a cat on a mat", "a cat"]],
    )
    overall, _ = ter(dict(enumerate(predictions)), dict(enumerate(references)))
    assert overall == pytest.approx(sacrebleu.corpus_ter(predictions, list(zip(*references, strict=True))).score)


def test_diversity_at_its_two_ends():
    same = score_diversity([["a dog runs on grass"] * 2])
    assert same == pytest.approx({"distinct-1": 50, "distinct-2": 50, "self-BLEU": 100})
    other = score_diversity([["a dog runs on grass", "two cats sleep in boxes"]])
    assert other == pytest.approx({"distinct-1": 100, "distinct-2": 100, "self-BLEU": 0}, abs=1e-6)


def test_each_rating_is_a_row_of_its_own():
    assert correlations([0.1, 0.9], [[1, 1], [4, 4]]) == pytest.approx({"spearman": 1, "kendall": 1})
    assert correlations([0.1, 0.9], [[1, 4], [1, 4]])["spearman"] == pytest.approx(0)


def test_clipscore_equals_open_clips_own_pass_and_chair_runs_on_coco(vlp_command, real_data, tmp_path):
    import open_clip

    coco = real_data / "coco"
    captions = json.loads((coco / "captions_val2017_50.json").read_text())["annotations"]
    results = [captions[0], next(other for other in captions if other["image_id"] != captions[0]["image_id"])]
    results[1] = results[1] | {"caption": "a zebra holding a toothbrush"}
    (tmp_path / "results.json").write_text(json.dumps(results))
    vlp_command(
        "score", "captions", tmp_path / "results.json", coco / "captions_val2017_50.json", "--subset", "--ter",
        "--clipscore", coco / "val2017", "--chair", coco / "instances_val2017_50.json",
        "--per_image", tmp_path / "each.json",
    )  # fmt: skip
    true, false = json.loads((tmp_path / "each.json").read_text())
    assert (true["invented"], false["invented"], true["TER"]) == ([], ["zebra", "toothbrush"], 0)

    model, _, prepare = open_clip.create_model_and_transforms("ViT-B-32-quickgelu", "openai")
    with torch.no_grad():
        image = model.encode_image(prepare(open_image(coco / "val2017" / f"{true['image_id']:012d}.jpg"))[None], True)
        text = model.encode_text(open_clip.tokenize([f"A photo depicts {true['caption']}"]), True)
    expected = 2.5 * (image @ text.T).item()
    assert true["CLIPScore"] == pytest.approx(100 * expected, abs=0.01)
    assert true["RefCLIPScore"] == pytest.approx(200 * expected / (1 + expected), abs=0.01)
    assert false["RefCLIPScore"] < true["RefCLIPScore"]
