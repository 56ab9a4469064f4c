"""Novel objects, styles, retrieval and diversity. Finished runs in FOLDER are not run again."""

import argparse
import csv
import json
from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import Path
from random import Random

import vlp
from vlp.cli import main
from vlp.data.annotations import read_captions
from vlp.data.sample import Sample
from vlp.data.shapes.samples import Shapes, scene_of, share_of_things_right
from vlp.data.text.cleaning import mentions
from vlp.metrics.captions import score_captions
from vlp.metrics.diversity import score_diversity
from vlp.metrics.objects import word_f1

FROM_SCRATCH = ["--train.epochs=2", "--train.learning_rate=1e-3", "--train.warmup=0.1"]
STYLES = {"positive": ("lovely", "nice", "beautiful"), "negative": ("ugly", "dull", "sad")}
NOUNS = ("horse", "motorcycle", "boat", "guitar")


def write_table(path: Path, header: str, rows: Iterable[Sequence[str]]) -> Path:
    with path.open("w", newline="") as file:
        csv.writer(file).writerows([header.split(), *rows])
    return path


def saved(samples: Iterable[Sample], folder: Path) -> list[Sample]:
    folder.mkdir(parents=True, exist_ok=True)
    kept = []
    for sample in samples:
        sample.media.save(folder / f"{sample.key}.png", compress_level=1)
        kept.append(sample._replace(media=f"{sample.key}.png"))
    return kept


def shapes_in(sample: Sample) -> set[str]:
    return {thing.shape for thing in scene_of(sample.key).things}


def trained(output: Path, *flags: object) -> Path:
    main(["finetune", "coco", *map(str, flags), *OPTIONS.flags, f"--output={output}"])
    return output / "model"


def novel_shapes(folder: Path) -> dict[str, dict[str, float]]:
    """No captioned scene has a cross. Other scenes give labels, and yet others give text."""
    train = saved((one for one in Shapes("train", 24_000) if "cross" not in shapes_in(one)), folder)
    val, labelled = saved(Shapes("val", 200), folder), saved(Shapes("train-labelled", 4000), folder)
    rows = [(one.media, text, one.key.partition("-")[0]) for one in train + val for text in one.texts]
    captions = write_table(folder / "captions.csv", "file caption split", rows)
    rows = [(one.media, shape) for one in labelled for shape in sorted(shapes_in(one))]
    labels = write_table(folder / "labels.csv", "file label", rows)
    (folder / "text.txt").write_text("\n".join(text for one in Shapes("train-text", 4000) for text in one.texts))
    test, results = list(Shapes(OPTIONS.split, 1000)), {}
    for name, more in {
        "captions": [],
        "joint": [f"--data.labels={labels}", f"--data.text={folder / 'text.txt'}"],
    }.items():
        model = vlp.load(trained(folder / name, f"--data.annotations={captions}", *FROM_SCRATCH, *more))
        said = {
            one.key: caption.text for one, caption in zip(test, model.caption(one.media for one in test), strict=True)
        }
        references = {one.key: one.texts for one in test}
        others = {one.key: said[one.key] for one in test if "cross" not in shapes_in(one)}
        cider = score_captions(others, references).overall["CIDEr"]
        results[name] = word_f1(said, references, ["cross"]) | {"CIDEr of other scenes": cider}
    return results


def styled_shapes(folder: Path) -> dict[str, dict[str, float]]:
    """One scene in twenty has a styled caption beside its three plain ones."""
    train, random = saved(Shapes("train", 6000), folder), Random(0)
    rows = [(one.media, text, "") for one in train for text in one.texts]
    for one in train[::20]:
        style = random.choice(list(STYLES))
        rows.append((one.media, f" {one.texts[0]}".replace(" a ", f" a {random.choice(STYLES[style])} ", 1), style))
    captions = write_table(folder / "captions.csv", "file caption style", rows)
    model = vlp.load(trained(folder / "run", f"--data.annotations={captions}", f"--init={OPTIONS.init}"))
    test, results = list(Shapes(OPTIONS.split, 500)), {}
    for style in (*STYLES, "plain"):
        said = [caption.text for caption in model.caption((one.media for one in test), style=style)]
        shown = [
            [name for name, words in STYLES.items() if set(words) & set(text.split())] or ["plain"] for text in said
        ]
        right = share_of_things_right(zip((one.key for one in test), said, strict=True))
        results[style] = {"followed": 100 * shown.count([style]) / len(test), "things right": 100 * right}
    return results


def novel_flickr(folder: Path) -> dict[str, dict[str, float]]:
    """A training image whose captions name one of four nouns keeps only that as a label; its captions are the text."""
    folder.mkdir(parents=True, exist_ok=True)
    images, named_in = read_captions(OPTIONS.flickr8k / "Flickr8k.token.txt"), mentions(NOUNS)
    held = {one: nouns for one in images if one.split == "train" and (nouns := named_in(" ".join(one.captions)))}
    rows = [(one.file, text, one.split) for one in images if one not in held for text in one.captions]
    captions = write_table(folder / "captions.csv", "file caption split", rows)
    labels = write_table(folder / "labels.csv", "file label", [(one.file, "|".join(sorted(held[one]))) for one in held])
    (folder / "text.txt").write_text("\n".join(text for one in held for text in one.captions))
    data = [f"--data.annotations={captions}", f"--data.labels={labels}", f"--data.text={folder / 'text.txt'}"]
    trained(folder / "run", "--config=small", "--train.epochs=2", *data, f"--data.images={OPTIONS.flickr8k / 'images'}")
    return json.loads((folder / "run" / "scores.json").read_text())


def retrieval(folder: Path) -> dict[str, dict[str, float]]:
    data = [
        f"--data.annotations={OPTIONS.flickr8k / 'Flickr8k.token.txt'}",
        f"--data.images={OPTIONS.flickr8k / 'images'}",
    ]
    flags = ["--contrastive=1", "--train.epochs=1", "--train.batch_size=32", "--train.learning_rate=3e-4"]
    trained(folder, f"--init={OPTIONS.init}", *data, *flags)
    return json.loads((folder / "scores.json").read_text())


def diversity(folder: Path) -> dict[str, dict[str, float]]:
    """Five captions each of 100 validation images, beside five beams and what people wrote."""
    images = [one for one in read_captions(OPTIONS.flickr8k / "Flickr8k.token.txt") if one.split == "val"][:100]
    model, files = vlp.load(OPTIONS.init), [OPTIONS.flickr8k / "images" / one.file for one in images]
    beams = (
        model.search(model.see(model.image_processor(file)), replace(model.decoding, beam_size=5))[0][0]
        for file in files
    )
    sets = {
        "--count 5": [[one.text for one in captions] for captions in model.captions(files, 5)],
        "five beams": [[model.tokenizer.decode(one.tokens) for one in found] for found in beams],
        "people": [list(one.captions) for one in images],
    }
    return {name: score_diversity(captions) for name, captions in sets.items()}


if __name__ == "__main__":
    CASES = {case.__name__: case for case in (novel_shapes, styled_shapes, novel_flickr, retrieval, diversity)}
    parser = argparse.ArgumentParser(description=__doc__, epilog="Other flags go to the training runs.")
    parser.add_argument("case", choices=list(CASES))
    parser.add_argument("folder", type=Path)
    parser.add_argument("--init", help="a model of shapes for styled_shapes; of Flickr8k for retrieval and diversity")
    parser.add_argument("--flickr8k", type=Path, help="the data set's folder")
    parser.add_argument("--split", default="test", help="names the unseen shapes that are scored")
    OPTIONS, rest = parser.parse_known_args()
    OPTIONS.flags = rest
    print(json.dumps(CASES[OPTIONS.case](OPTIONS.folder), indent=1))
