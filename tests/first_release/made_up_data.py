"""Write the tiny data sets that the stored models and runs were trained on: a coloured square on the left or right."""

import json
import shutil
from typing import NamedTuple

import av
import numpy as np
from PIL import Image

COLOURS = {"red": (230, 30, 30), "green": (30, 200, 30), "blue": (40, 60, 240)}
SIDES = ("left", "right")
SPLITS = ["train"] * 18 + ["val"] * 3 + ["test"] * 3
VIDEO_SECONDS = 12


class Scene(NamedTuple):
    number: int

    @property
    def name(self):
        return f"s{self.number:02d}"

    @property
    def split(self):
        return SPLITS[self.number]

    @property
    def colour(self):
        return list(COLOURS)[self.number % 3]

    @property
    def side(self):
        return SIDES[self.number % 2]

    @property
    def box(self):
        """Return the square's edges in a picture of 16 by 16 pixels."""
        left, top = 1 + 8 * (self.number % 2), 1 + self.number // 3
        return left, top, left + 6, top + 6

    @property
    def captions(self):
        return [f"a {self.colour} square on the {self.side}", f"the square is {self.colour}"]

    def pixels(self, fall=0):
        pixels = np.full((16, 16, 3), 20 + 2 * self.number, np.uint8)
        left, top, right, bottom = self.box
        pixels[top + fall : bottom + fall, left:right] = COLOURS[self.colour]
        return pixels

    def features(self, rows, random):
        """Return noisy rows that show the colour and the side. Float16 keeps the files small."""
        signal = np.concatenate([np.eye(3)[self.number % 3], np.eye(2)[self.number % 2], [0]])
        return (2 * signal + random.integers(-4, 5, (rows, 6)) / 8).astype(np.float16)


SCENES = [Scene(number) for number in range(len(SPLITS))]


def write_data(folder):
    for name in ("images", "clips", "regions", "frames", "flow", "both_streams", "long", "Sentences", "Annotations"):
        (folder / name).mkdir(parents=True)
    for scene in SCENES:
        _write_media(folder, scene)
    _write_captions(folder)
    _write_awkward_captions(folder)
    _write_questions(folder)
    _write_events(folder)
    _write_image_boxes(folder)
    _write_clip_boxes(folder)


def _write_media(folder, scene):
    random = np.random.default_rng(scene.number)
    Image.fromarray(scene.pixels()).save(folder / "images" / f"{scene.name}.png")
    corners = random.integers(0, 8, (4, 2)) / 16
    boxes = np.hstack([corners, corners + random.integers(2, 8, (4, 2)) / 16]).astype(np.float16)
    np.savez(folder / "regions" / scene.name, features=scene.features(4, random), boxes=boxes)
    frames, flow = scene.features(8, random), scene.features(8, random)[:, :4]
    np.save(folder / "frames" / scene.name, frames)
    np.save(folder / "flow" / scene.name, flow)
    np.savez(folder / "both_streams" / scene.name, features=frames, flow=flow)
    halves = [scene.features(6, random), Scene(scene.number + 1).features(6, random)]
    np.save(folder / "long" / scene.name, np.concatenate(halves))
    # The codec is lossless, so that every decoder gives the same pixels.
    with av.open(folder / "clips" / f"{scene.name}.mkv", "w") as container:
        stream = container.add_stream("ffv1", rate=2, width=16, height=16, pix_fmt="bgr0")
        for frame in range(5):
            container.mux(stream.encode(av.VideoFrame.from_ndarray(scene.pixels(fall=frame), format="rgb24")))
        container.mux(stream.encode())


def _write_table(path, header, rows):
    path.write_text("\n".join([header, *(",".join(row) for row in rows)]) + "\n")


def _write_captions(folder):
    rows = [(scene.name, caption, scene.split) for scene in SCENES for caption in scene.captions]
    _write_table(folder / "captions.csv", "file,caption,split", rows)
    styled = [(scene.name, f"a large {scene.colour} square", scene.split, "positive") for scene in SCENES]
    _write_table(folder / "styles.csv", "file,caption,split,style", [(*row, "") for row in rows] + styled)


def _write_awkward_captions(folder):
    """Write the files that later releases read in another way than the first did."""
    rows = [(scene.name, scene.captions[0]) for scene in SCENES]
    _write_table(folder / "no_splits.csv", "file,caption", rows)
    rows = [(scene.name, scene.colour, *scene.captions, scene.split) for scene in SCENES]
    _write_table(folder / "several_columns.csv", "file,title,description,text,split", rows)
    rows = [
        (scene.name, scene.captions[0], scene.split, ("positive", "negative")[scene.number % 2]) for scene in SCENES
    ]
    _write_table(folder / "all_styled.csv", "file,caption,split,style", rows)
    rows = [(scene.name, " and ".join(scene.captions * 10), scene.split) for scene in SCENES]
    _write_table(folder / "long_captions.csv", "file,caption,split", rows)

    shutil.copy(folder / "images" / "s00.png", folder / "images" / "copy.png")
    rows = [(f"{scene.name}.png", scene.captions[0], scene.split) for scene in SCENES]
    _write_table(folder / "with_a_copy.csv", "file,caption,split", [*rows, ("copy.png", "a red square", "test")])

    annotations = [
        {"image_id": scene.number, "caption": caption, "is_rejected": rejected, "is_precanned": precanned}
        for scene in SCENES
        for caption, rejected, precanned in [
            (scene.captions[0], False, False),
            ("spam", True, False),
            ("Quality issues are too severe to recognize visual content.", False, True),
        ]
    ]
    images = [{"id": scene.number, "file_name": f"{scene.name}.png"} for scene in SCENES]
    (folder / "vizwiz.json").write_text(json.dumps({"images": images, "annotations": annotations}))


def _write_questions(folder):
    records = [
        {"image": scene.name, "question": question, "answers": [answer] * 8 + [other] * 2, "split": scene.split}
        for scene in SCENES
        for question, answer, other in [("what colour", scene.colour, "red"), ("where is it", scene.side, "left")]
    ]
    (folder / "questions.json").write_text(json.dumps(records))


def _write_events(folder):
    database = {
        scene.name: {
            "duration": VIDEO_SECONDS,
            "subset": scene.split,
            "annotations": [
                {"segment": [0, 6], "sentence": scene.captions[0]},
                {"segment": [6, VIDEO_SECONDS], "sentence": Scene(scene.number + 1).captions[1]},
            ],
        }
        for scene in SCENES
    }
    (folder / "events.json").write_text(json.dumps({"database": database}))


def _write_image_boxes(folder):
    """Write the layout of Flickr30k Entities."""
    for scene in SCENES:
        sentence = f"[/EN#1/other a {scene.colour} square] on the {scene.side}\n"
        (folder / "Sentences" / f"{scene.name}.txt").write_text(sentence)
        names = ("xmin", "ymin", "xmax", "ymax")
        edges = "".join(f"<{name}>{edge}</{name}>" for name, edge in zip(names, scene.box, strict=True))
        (folder / "Annotations" / f"{scene.name}.xml").write_text(
            "<annotation><size><width>16</width><height>16</height></size>"
            f"<object><name>1</name><bndbox>{edges}</bndbox></object></annotation>"
        )
    entities = folder / "entities"
    entities.mkdir()
    for name in ("Sentences", "Annotations"):
        (folder / name).rename(entities / name)
    for split, names in _names_by_split().items():
        (entities / f"{split}.txt").write_text("\n".join(names) + "\n")


def _write_clip_boxes(folder):
    """Write the layout of ActivityNet-Entities, whose boxes are drawn on frames that are 720 pixels wide."""
    annotations = {}
    for scene in SCENES:
        segment = {
            "timestamps": [0, 2.5],
            "tokens": scene.captions[0].split(),
            "process_idx": [[2]],
            "process_bnd_box": [[45 * edge for edge in scene.box]],
            "frame_ind": [scene.number % 10],
        }
        annotations[scene.name] = {"segments": {"0": segment}}
    (folder / "clip_boxes.json").write_text(json.dumps({"annotations": annotations}))
    (folder / "split_ids_anet_entities.json").write_text(json.dumps(_names_by_split()))


def _names_by_split():
    return {split: [scene.name for scene in SCENES if scene.split == split] for split in dict.fromkeys(SPLITS)}
