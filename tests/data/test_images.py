import numpy as np
import pytest
from helpers import encoded
from PIL import Image

from vlp.data.media import images
from vlp.data.media.images import open_image
from vlp.data.media.processor import ImageProcessor
from vlp.errors import BadSample


def halves():
    """Dark on the left, light on the right."""
    return Image.fromarray(np.repeat([[60] * 32 + [200] * 32], 48, axis=0).astype(np.uint8)).convert("RGB")


def rotated_by_exif():
    exif = Image.Exif()
    exif[0x0112] = 6
    return encoded(halves().transpose(Image.Transpose.ROTATE_90), exif=exif)


SAME_PICTURE = {
    "grey": lambda: encoded(halves().convert("L")),
    "cmyk": lambda: encoded(halves().convert("CMYK")),
    "palette": lambda: encoded(halves().quantize(), "GIF"),
    "webp": lambda: encoded(halves(), "WEBP"),
    "tiff": lambda: encoded(halves(), "TIFF"),
    "sixteen bits": lambda: encoded(Image.fromarray(np.asarray(halves().convert("L")).astype(np.uint16) * 257), "PNG"),
    "float": lambda: encoded(Image.fromarray(np.asarray(halves().convert("L"), np.float32) / 255), "TIFF"),
    "exif": rotated_by_exif,
}


@pytest.mark.parametrize("kind", SAME_PICTURE)
def test_every_kind_of_file_gives_the_picture_that_a_viewer_shows(kind):
    image = open_image(SAME_PICTURE[kind]())
    assert (image.mode, image.size) == ("RGB", (64, 48))
    assert np.abs(np.asarray(image, int) - np.asarray(halves())).mean() < 3


def test_transparency_is_white():
    assert open_image(encoded(Image.new("RGBA", (4, 4), (0, 0, 0, 0)), "PNG")).getpixel((0, 0)) == (255, 255, 255)


@pytest.mark.parametrize(("content", "reason"), [(b"", "not an image"), (encoded(halves())[:-30], "damaged")])
def test_a_broken_file_is_a_bad_sample(content, reason):
    with pytest.raises(BadSample, match=reason):
        open_image(content)


def test_an_enormous_image_is_refused_from_its_header(monkeypatch):
    monkeypatch.setattr(images, "MAX_PIXELS", 1000)
    with pytest.raises(BadSample, match="more than 1,000 pixels"):
        open_image(encoded(halves())[:-30])


def test_the_fast_decode_and_resize_equal_pillows():
    noise = np.random.default_rng(0).integers(256, size=(12, 16, 3), dtype=np.uint8)
    jpeg = encoded(Image.fromarray(noise).resize((640, 480), Image.Resampling.BICUBIC), quality=95)
    plain = np.asarray(open_image(jpeg).resize((224, 224), Image.Resampling.BICUBIC), int)
    assert np.abs(ImageProcessor(224)(jpeg).values[0, 0].numpy() - plain).mean() < 2


def test_crops_vary_but_never_flip():
    crops = [ImageProcessor(16)(halves(), np.random.default_rng(seed)).values[0, 0] for seed in range(30)]
    assert all(crop[:, 0].max() < 70 and crop[:, -1].min() > 190 for crop in crops)
    assert len({int(crop.sum()) for crop in crops}) > 3
