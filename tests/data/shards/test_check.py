"""Each fault of a shard, as `vlp check` reports it and as training meets it."""

import json
import struct
import tarfile
import zlib

import pytest
from helpers import SMALL_MODEL, encoded, history, write_shapes_shards, write_tar
from PIL import Image

JPEG = encoded()


def enormous_png():
    png = encoded(format="PNG")
    header = b"IHDR" + struct.pack(">II", 60_000, 60_000) + png[24:29]
    return png[:12] + header + struct.pack(">I", zlib.crc32(header)) + png[33:]


def three_samples(path):
    members = [(f"{path.stem}{n}.{kind}", data) for n in range(3) for kind, data in (("jpg", JPEG), ("txt", "a dog"))]
    return write_tar(path, members, tarfile.USTAR_FORMAT)


@pytest.fixture
def dirty(tmp_path):
    folder = write_shapes_shards(tmp_path / "shards", [60])
    whole = three_samples(folder / "cut.tar").read_bytes()
    (folder / "cut.tar").write_bytes(whole[: whole.index(b"cut2.jpg") + 600])
    header = three_samples(folder / "header.tar")
    header.write_bytes(header.read_bytes().replace(b"header1.jpg", b"heXder1.jpg"))
    write_tar(folder / "empty.tar", [])
    three_samples(folder / "short.tar")
    (folder / "short_stats.json").write_text('{"successes": 4}')
    write_tar(
        folder / "samples.tar",
        [
            ("mute.jpg", JPEG), ("blank.jpg", JPEG), ("blank.txt", " \n"), ("blind.txt", "a dog"),
            ("html.jpg", "<html>"), ("html.txt", "a dog"), ("half.jpg", JPEG[:-40]), ("half.txt", "a dog"),
            ("huge.png", enormous_png()), ("huge.txt", "a dog"),
            ("5.jpg", JPEG), ("5.txt", "<script>alert(1)</script>"),
        ],
    )  # fmt: skip
    return folder


FAULTS = [
    "cut.tar: it is cut off",
    "header.tar: it has a damaged header",
    "header.tar:header1: it has no image",
    "samples.tar:mute: it has no caption",
    "samples.tar:blank: it has no caption",
    "samples.tar:blind: it has no image",
    "samples.tar:html: not an image",
    "samples.tar:half: the image is damaged",
    "samples.tar:huge: the image has more than 160,000,000 pixels",
]


def test_check_names_every_fault(dirty, tmp_path, capfd, vlp_command):
    assert "found 12 fault(s)" in vlp_command("check", dirty, "--output", tmp_path / "page.html", fails=True)
    out = capfd.readouterr().out
    more = [
        "empty.tar: it is empty",
        "short.tar: it holds 3 samples but its count file says 4",
        "samples.tar:5: the key",
    ]
    assert [fault for fault in FAULTS + more if fault not in out] == []
    assert "6 shards, 75 samples, 68 usable" in out
    page = (tmp_path / "page.html").read_text()
    assert "it is cut off" in page
    assert "&lt;script&gt;" in page
    assert "<script>" not in page


def test_check_passes_sound_shards_and_measures_them(tmp_path, vlp_command):
    sizes = [(640, 480), (100, 200), (1000, 30)]
    members = [(f"{n}.jpg", encoded(Image.new("RGB", size))) for n, size in enumerate(sizes)]
    shard = write_tar(tmp_path / "a.tar", members + [(f"{n}.txt", "word " * (n + 1)) for n in range(3)])
    found = json.loads(vlp_command("check", shard, "--json", "--output", tmp_path / "page.html").out)
    assert (found["samples"], found["usable"], found["faults"]) == (3, 3, [])
    assert [found["image_width"][name] for name in ("least", "median", "most")] == [100, 640, 1000]
    assert (found["image_height"]["least"], found["caption_words"]["median"]) == (30, 2)
    assert (tmp_path / "page.html").read_text().count("data:image/jpeg") == 3


def test_training_names_the_same_faults_and_uses_all_the_rest(dirty, tmp_path, vlp_command):
    flags = [*SMALL_MODEL, "--data.shards", dirty, "--train.max_bad_share=0.5", "--output", tmp_path / "run"]
    log = vlp_command("pretrain", *flags).err
    more = ["hold no samples: " + str(dirty / "empty.tar"), "short.tar, sample 4: it holds only 3 samples"]
    assert [fault for fault in FAULTS + more if fault not in log] == []
    assert history(tmp_path / "run", "samples")[-1] - history(tmp_path / "run", "bad_samples")[-1] == 68
