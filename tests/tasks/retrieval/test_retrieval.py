"""The contrastive loss, recall, and searching a folder."""

import json
import shutil

import numpy as np
import pytest
import torch
from helpers import SMALL_MODEL, new_model
from PIL import Image

import vlp
from vlp.cli import main
from vlp.data.loader import Loader, Share
from vlp.data.sample import ListSource
from vlp.data.shapes.samples import Shapes
from vlp.metrics.retrieval import recalls
from vlp.tasks.captioning.samples import CaptionProcessor
from vlp.tasks.retrieval.head import RetrievalHead
from vlp.tasks.retrieval.inference import embed_images, embed_texts
from vlp.tasks.retrieval.objective import TEMPERATURE, WithContrastive

COLOURS = ("red", "green", "blue", "yellow", "purple", "white")


def test_the_loss_equals_the_plain_one_on_the_embeddings_that_search_uses():
    model, samples = new_model(), [*Shapes("train", 4)]
    samples[2] = samples[2]._replace(media=b"unreadable")
    model.network.set_heads(RetrievalHead(model.network.spec, max_tokens=64))
    loader = Loader(ListSource(samples), model.image_processor, CaptionProcessor(model.tokenizer, 64, 3), 4, Share(4))
    batch = next(loader.one_epoch())
    pairs = [(image, caption.text) for image, captions in enumerate(batch.texts) for caption in captions]
    images, texts = embed_images(model, batch.inputs), embed_texts(model, [text for _, text in pairs])
    logits, expected = torch.from_numpy(texts @ images.T / TEMPERATURE), 0
    for row, (paired, text) in enumerate(pairs):
        competing = [other for other, (image, _) in enumerate(pairs) if other == row or image != paired]
        loss = (logits[row, [0, 1, 3]].logsumexp(0) + logits[competing, paired].logsumexp(0)) / 2 - logits[row, paired]
        expected += loss * (len(model.tokenizer.encode(text)) + 1)
    assert WithContrastive(model.network, 1, 4)(batch)["contrastive"].item() == pytest.approx(expected.item(), rel=1e-4)


def test_recall_on_worked_cases():
    images, texts = np.eye(3), np.array([[1, 0, 0], [0.1, 0.9, 0], [0, 0.8, 0], [0, 0, 0]])
    scores = recalls(images, texts, np.array([0, 0, 1, 2]))
    assert (scores["R@1 text to image"], scores["R@1 image to text"]) == pytest.approx((50, 100 / 3))
    assert scores["R@5 text to image"] == 100
    assert recalls(np.ones((20, 2)), np.ones((20, 2)), np.arange(20))["R@10 image to text"] == 0


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    folder = tmp_path_factory.mktemp("colours")
    for split, side in (("train", 8), ("val", 9)):  # Copies would be left out of training.
        (folder / "data" / split).mkdir(parents=True)
        for colour in COLOURS:
            Image.new("RGB", (side, side), colour).save(folder / "data" / split / f"{split} {colour}.png")
            (folder / "data" / split / f"{split} {colour}.txt").write_text(f"a {colour} picture")
    flags = [*SMALL_MODEL, "--contrastive=1", "--train.steps=80", "--train.batch_size=6", "--train.eval_every=99"]
    main(["finetune", "coco", *flags, f"--data.annotations={folder / 'data'}", f"--output={folder / 'run'}"])
    return folder


def test_finetuning_learns_to_retrieve(trained):
    scores = json.loads((trained / "run" / "scores.json").read_text())["val"]
    assert scores["R@1 text to image"] == scores["R@1 image to text"] == 100


def test_search_embeds_only_what_is_new_and_forgets_what_is_gone(trained, vlp_command, tmp_path, capfd):
    photos = shutil.copytree(trained / "data" / "val", tmp_path / "photos")
    search = ["search", "a blue picture", photos, "--model", trained / "run", "--json", "--count=6"]

    def found():
        out, log = vlp_command(*search)
        return [json.loads(line)["file"].removeprefix(f"{photos}/") for line in out.splitlines()], log.strip()

    files, log = found()
    assert (files[0], len(files), log) == ("val blue.png", 6, "Embedding 6 new files")
    assert found() == (files, "")
    (photos / "val blue.png").replace(photos / "val red.png")
    files, log = found()
    assert (files[0], len(files), log) == ("val red.png", 5, "Embedding 1 new files")

    (photos / "broken.jpg").write_text("<html>")
    assert "1 files could not be read" in vlp_command(*search, fails=True)
    assert len(capfd.readouterr().out.splitlines()) == 5


def test_a_model_with_no_embedding_says_how_to_get_one(vlp_command, saved_model, tmp_path):
    assert "--contrastive" in vlp_command("search", "a dog", tmp_path, "--model", saved_model, fails=True)


def test_pretraining_with_it_gives_a_model_that_searches(vlp_command, trained, tmp_path):
    flags = [*SMALL_MODEL, "--contrastive=1", "--train.steps=2", "--train.precision=bf16", "--data.val_samples=2"]
    vlp_command("pretrain", *flags, "--output", tmp_path)
    assert len(vlp.load(tmp_path).find("red", trained / "data", count=3).matches) == 3
