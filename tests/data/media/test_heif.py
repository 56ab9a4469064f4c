"""HEIC photographs, in tiles and turned as phones write them, are read wherever images are."""

import asyncio
import io
import subprocess
import sys

import numpy as np
import pillow_heif
import pytest
from aiohttp.test_utils import TestClient, TestServer
from helpers import encoded, new_model, write_tar
from PIL import ExifTags, Image

from vlp.data.media import images
from vlp.data.media.images import image_size, is_image, open_image
from vlp.data.rules import FIRST_RULES
from vlp.data.shards.reader import Shard
from vlp.errors import BadSample
from vlp.server import application

QUARTERS = np.array([[[255, 0, 0], [0, 255, 0]], [[0, 0, 255], [255, 255, 255]]], np.uint8)
PICTURE = Image.fromarray(QUARTERS).resize((192, 128), Image.Resampling.NEAREST)


def heic(orientation=1):
    """Return PICTURE as six tiles, stored so that a viewer must apply the EXIF `orientation`."""
    exif, file = Image.Exif(), io.BytesIO()
    exif[ExifTags.Base.Orientation] = orientation
    stored = {1: PICTURE, 2: PICTURE.transpose(Image.Transpose.FLIP_LEFT_RIGHT), 6: PICTURE.rotate(90, expand=True)}
    pillow_heif.from_pillow(stored[orientation]).save(file, quality=90, tile_size=64, exif=exif.tobytes())
    assert b"grid" in file.getvalue()
    return file.getvalue()


def assert_is_the_picture(image):
    assert image.size == PICTURE.size
    assert np.abs(np.asarray(image, int) - np.asarray(PICTURE)).mean() < 4


@pytest.fixture(scope="module")
def photograph():
    return heic(orientation=6)


@pytest.mark.parametrize("orientation", [1, 2, 6])
def test_tiles_are_joined_and_turned_once(orientation):
    content = heic(orientation)
    assert_is_the_picture(open_image(content))
    assert image_size(content) == PICTURE.size


def test_the_general_brand_may_be_heic_or_avif(photograph):
    for content in (photograph, encoded(PICTURE, "AVIF", quality=90)):
        assert_is_the_picture(open_image(content[:8] + b"mif1" + content[12:]))


@pytest.mark.parametrize("length", [20, 200, -300, -150, -1])
def test_a_cut_off_file_is_a_damaged_image_and_no_video(photograph, length):
    assert is_image(photograph[:length])
    with pytest.raises(BadSample, match=r"^the image is damaged[^\n]*\)$"):
        open_image(photograph[:length])


def test_data_that_a_phone_appended_does_no_harm(photograph):
    assert_is_the_picture(open_image(photograph + b"MotionPhoto_Data and so on"))


def test_the_pixel_limit_holds(photograph, monkeypatch):
    monkeypatch.setattr(images, "MAX_PIXELS", 10_000)
    with pytest.raises(BadSample, match="more than 10,000 pixels"):
        open_image(photograph)


def test_the_decoder_is_imported_only_for_such_a_file():
    code = "import sys, vlp.data.media.images as images; images.open_image(sys.stdin.buffer.read())"
    subprocess.run(
        [sys.executable, "-c", f"{code}; assert 'pillow_heif' not in sys.modules"], input=encoded(), check=True
    )


def test_a_folder_of_them_is_sharded(photograph, vlp_command, tmp_path):
    (tmp_path / "a.HEIC").write_bytes(photograph)
    (tmp_path / "a.txt").write_text("four colours")
    vlp_command("shard", tmp_path, "--split=all", "--output", tmp_path / "shards")
    (tar,) = (tmp_path / "shards").glob("*.tar")
    assert_is_the_picture(open_image(Shard(tar).media(0)))


def test_in_a_shard_it_is_the_image_unless_a_copy_lies_beside_it(photograph, tmp_path):
    members = [("1.HEIC", photograph), ("1.txt", "a"), ("2.heic", photograph), ("2.jpg", encoded()), ("2.txt", "b")]
    tar = write_tar(tmp_path / "0.tar", members)
    shard = Shard(tar)
    assert [shard.media(number) for number in range(len(shard))] == [photograph, encoded()]
    with pytest.raises(BadSample, match="no image"):
        Shard(tar, FIRST_RULES).media(0)


def test_the_server_sees_the_whole_photograph(photograph):
    async def explain(content):
        model = new_model()
        async with TestClient(TestServer(application(model, model, megabytes=1, local_only=True))) as client:
            reply = await client.post("/api/explain?text=red", data=content)
            return reply.status, await reply.json()

    status, reply = asyncio.run(explain(photograph))
    assert (status, reply) == asyncio.run(explain(encoded(open_image(photograph), "PNG")))
    assert status == 200
