"""`vlp shard`, with stock webdataset as the reader."""

import io
import json
import logging

import numpy as np
import pytest
import webdataset
from PIL import Image

from vlp.cli.shard import main
from vlp.data.records import Captioned, CaptionRecord
from vlp.data.shards.writer import Encoded, to_jpeg, write_shards
from vlp.errors import UserError
from vlp.system import in_parallel


def picture(format="JPEG", mode="RGB", size=(48, 32), **options):
    stream = io.BytesIO()
    noise = np.random.default_rng(0).integers(0, 256, (size[1], size[0], 3), dtype=np.uint8)
    Image.fromarray(noise).convert(mode).save(stream, format, **options)
    return stream.getvalue()


def shard(annotations, output, *flags):
    main([str(annotations), "--output", str(output), "--hold_out=0", *map(str, flags)])


def stock(output):
    return webdataset.WebDataset(sorted(map(str, output.glob("*.tar"))), shardshuffle=False)


def files_in(output):
    return [json.loads(sample["json"])["file"] for sample in stock(output)]


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


@pytest.fixture(autouse=True)
def plain_logging(monkeypatch):
    monkeypatch.setattr(logging.getLogger("vlp"), "handlers", [])  # other tests leave one on a closed stream


@pytest.fixture
def table(tmp_path):
    """Ten training images with two captions each, and a test image that does not exist."""
    rows = ["file,caption,split", "absent.jpg,Nothing,test"]
    for number in range(10):
        (tmp_path / f"v1.{number}.jpg").write_bytes(picture())
        rows += [f'v1.{number}.jpg,"Café 🐕\n<b>{number}</b>",train', f"v1.{number}.jpg,Another,train"]
    (tmp_path / "captions.csv").write_text("\n".join(rows), encoding="utf-8")
    return tmp_path / "captions.csv"


def test_stock_webdataset_reads_every_sample(table, tmp_path):
    shard(table, tmp_path / "out", "--samples_per_shard", 4)
    samples = list(stock(tmp_path / "out").decode("pil").to_tuple("jpg;png", "txt", "json", "__key__"))
    assert sorted(text for _, text, _, _ in samples) == [f"Café 🐕 <b>{number}</b>" for number in range(10)]
    assert len({key for *_, key in samples}) == 10
    for image, text, metadata, _ in samples:
        file, first = f"v1.{text[-5]}.jpg", text.replace(" <", "\n<")
        assert image.size == (48, 32)
        assert metadata == {"caption": first, "captions": [first, "Another"], "id": file, "file": file}
    stats = [json.loads((tmp_path / f"out/0000{number}_stats.json").read_text()) for number in range(3)]
    assert stats == [{"format_version": 1, "count": size, "successes": size} for size in (4, 4, 2)]
    assert len(contents(tmp_path / "out")) == 6


def test_the_seed_alone_decides_the_bytes(table, tmp_path):
    for name, seed in [("a", 0), ("b", 0), ("c", 1)]:
        shard(table, tmp_path / name, "--seed", seed)
    assert contents(tmp_path / "a") == contents(tmp_path / "b")
    assert sorted(files_in(tmp_path / "c")) != files_in(tmp_path / "a") != files_in(tmp_path / "c")


def test_bad_images_are_named_and_the_rest_are_done(table, tmp_path, caplog):
    (tmp_path / "v1.0.jpg").unlink()
    (tmp_path / "v1.1.jpg").write_bytes(picture()[:-300])
    (tmp_path / "v1.2.jpg").write_text("<html>Not found</html>")
    (tmp_path / "mute.jpg").write_bytes(picture())
    table.write_text(table.read_text(encoding="utf-8") + "\nmute.jpg,,train", encoding="utf-8")
    with pytest.raises(UserError, match="4 of 11 images"):
        shard(table, tmp_path / "out")
    assert sorted(files_in(tmp_path / "out")) == [f"v1.{number}.jpg" for number in range(3, 10)]
    assert all(name in caplog.text for name in ("v1.0.jpg", "v1.1.jpg", "v1.2.jpg", "mute.jpg"))


def test_a_wrong_folder_is_one_line(table, tmp_path, caplog):
    (tmp_path / "empty").mkdir()
    with pytest.raises(UserError, match="point --images"):
        shard(table, tmp_path / "out", "--images", tmp_path / "empty")
    assert not (tmp_path / "out").exists()
    assert "v1.3.jpg" not in caplog.text


def test_a_split_that_is_not_there(table, tmp_path):
    with pytest.raises(UserError, match="no val split; give --split test or train or all"):
        shard(table, tmp_path / "out", "--split", "val")


def test_existing_shards_are_left_alone(table, tmp_path):
    shard(table, tmp_path / "out")
    before = contents(tmp_path / "out")
    with pytest.raises(UserError, match="already holds shards"):
        shard(table, tmp_path / "out", "--seed", 1)
    assert contents(tmp_path / "out") == before


def test_an_unfinished_run_shows_no_shard_and_can_be_redone(table, tmp_path):
    output = tmp_path / "out"

    def interrupted():
        yield from [Encoded(Captioned(1, "a.jpg", (CaptionRecord("A dog"),)), picture())] * 3
        assert not list(output.rglob("*.tar"))  # what `kill -9` would leave
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        write_shards(interrupted(), output, samples_per_shard=1)
    assert not contents(output)
    (output / ".unfinished-killed").mkdir()
    shard(table, output)
    assert sorted(contents(output)) == ["00000.tar", "00000_stats.json"]


@pytest.mark.parametrize("mode", ["RGB", "L"])
def test_an_ordinary_jpeg_is_kept_byte_for_byte(mode):
    assert to_jpeg(picture(mode=mode), max_side=32) == picture(mode=mode)


def rotated():
    exif = Image.Exif()
    exif[0x0112] = 6
    return picture(exif=exif)


@pytest.mark.parametrize(
    ("data", "size"),
    [
        (picture("PNG", "RGBA"), (48, 32)),
        (picture("GIF", "P"), (48, 32)),
        (picture(mode="CMYK"), (48, 32)),
        (picture(size=(300, 200)), (60, 40)),
        (rotated(), (32, 48)),
    ],
    ids=["transparent", "palette", "cmyk", "large", "rotated"],
)
def test_anything_else_becomes_an_upright_rgb_jpeg(data, size):
    image = Image.open(io.BytesIO(to_jpeg(data, max_side=40)))
    assert (image.format, image.mode, image.size, dict(image.getexif())) == ("JPEG", "RGB", size, {})


def test_threads_keep_the_order_and_run_little_ahead():
    items = iter(range(100_000))
    results = in_parallel(str, items)
    assert [next(results) for _ in range(50)] == [str(number) for number in range(50)]
    assert next(items) < 5000


def test_real_coco(real_data, tmp_path):
    shard(real_data / "coco/captions_val2017_50.json", tmp_path)
    samples = list(stock(tmp_path))
    assert len(samples) == 50
    for sample in samples:
        assert sample["jpg"] == (real_data / "coco/val2017" / json.loads(sample["json"])["file"]).read_bytes()
