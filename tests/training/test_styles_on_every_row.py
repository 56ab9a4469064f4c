from helpers import SMALL_MODEL
from PIL import Image

import vlp
from vlp.data.records import Borrowed, in_style, style_of
from vlp.data.sample import Sample
from vlp.tasks.captioning.styles import with_plain_captions


def styles_trained(*samples):
    trained = with_plain_captions([Sample(key, None, tuple(texts)) for key, *texts in samples])
    return [list(map(style_of, sample.texts)) for sample in trained]


def test_plain_copies_are_added_only_where_most_images_have_no_plain_caption():
    styled = in_style("a cup", "cubist")
    mostly_styled = [("a", styled), ("b", styled), ("c", "a cup"), ("text", Borrowed("a mug"))]
    assert styles_trained(*mostly_styled) == [["cubist", None], ["cubist", None], [None], [None]]
    repeated = [("a", styled)] * 3
    assert styles_trained(*repeated, ("b", "a cup"), ("c", "a cup")) == [["cubist"]] * 3 + [[None]] * 2


def test_an_unprompted_model_writes_the_captions_though_every_row_has_a_style(vlp_command, tmp_path):
    rows = ["file,caption,style,split"]
    for number in range(4):
        for colour, style in (("red", "baroque"), ("blue", "cubist")):
            Image.new("RGB", (8 + number, 8), colour).save(tmp_path / f"{colour}{number}.png")
            rows.append(f"{colour}{number}.png,a {colour} square,{style},{'train' if number else 'val'}")
    (tmp_path / "paintings.csv").write_text("\n".join(rows))
    flags = ["--train.steps=80", "--train.batch_size=6", f"--data.annotations={tmp_path / 'paintings.csv'}"]
    vlp_command("finetune", "coco", *SMALL_MODEL, *flags, "--output", tmp_path / "run")
    model = vlp.load(tmp_path / "run")
    captions = model.caption([tmp_path / "red0.png", tmp_path / "blue0.png"])
    assert [caption.text for caption in captions] == ["a red square", "a blue square"]
    assert model.styles == ["baroque", "cubist"]
