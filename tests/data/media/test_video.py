import io
import multiprocessing
import random
import tracemalloc
from bisect import bisect_right
from fractions import Fraction

import av
import numpy as np
import pytest
from PIL import Image

from vlp.data.media import video
from vlp.data.media.video import read_frames
from vlp.errors import BadSample

STEADY = [40 * n for n in range(100)]  # milliseconds
UNSTEADY = [40 * n for n in [*range(30), *range(60, 120, 3), *range(150, 180)]]
B_FRAMES = {"x264-params": "keyint=12:bframes=3:b-adapt=0:scenecut=0"}
OPEN_GROUPS = {"x264-params": "keyint=12:bframes=3:b-adapt=0:scenecut=0:open-gop=1"}
VP8 = {"codec": "libvpx", "options": {"g": "12", "deadline": "realtime"}}
NOISE = np.random.default_rng(0).integers(0, 256, (12, 100, 3), dtype=np.uint8).repeat(4, 0).repeat(4, 1)


def write_video(path, times=STEADY, codec="libx264", options=B_FRAMES, muxer=None, sound=0, prepare=None):
    """A 64 × 48 pan over noise, so that no two frames are alike."""
    with av.open(str(path), "w", options=muxer) as container:
        stream = container.add_stream(codec, rate=25, width=64, height=48, options=dict(options))
        stream.codec_context.thread_count = 1
        if prepare:
            prepare(stream)
        if sound:
            write_sound(container, sound)
        for n, time in enumerate(times):
            frame = av.VideoFrame.from_ndarray(np.roll(NOISE, n, 1)[:, :64].copy())
            frame.pts, frame.time_base = time // 40, Fraction(1, 25)
            container.mux(stream.encode(frame))
        container.mux(stream.encode())
    return path


def write_sound(container, seconds):
    stream = container.add_stream("aac", rate=8000, layout="mono")
    silence = av.AudioFrame.from_ndarray(np.zeros((1, 8000 * seconds), np.float32), "fltp", "mono")
    silence.sample_rate, silence.pts = 8000, 0
    container.mux(stream.encode(silence) + stream.encode())


def decode_everything(path):
    with av.open(str(path)) as container:
        return [frame.to_image(interpolation="BICUBIC") for frame in container.decode(video=0)]


def numbers(images, everything):
    number = {image.tobytes(): n for n, image in enumerate(everything)}
    return [number.get(image.tobytes()) for image in images]


CLIPS = {
    "b-frames.mp4": {},
    "b-frames.mov": {},
    "b-frames.mkv": {},
    "b-frames.avi": {},
    "open-groups.mp4": {"options": OPEN_GROUPS},
    "open-groups.mkv": {"options": OPEN_GROUPS},
    "open-groups.avi": {"options": OPEN_GROUPS},
    "mpeg4.avi": {"codec": "mpeg4", "options": {"g": "12", "bf": "2"}},
    "hevc.mp4": {"codec": "libx265", "options": {"x265-params": "keyint=12:log-level=none:pools=none"}},
    "one-keyframe.mp4": {"options": {}},
    "fragments.mp4": {"muxer": {"movflags": "frag_keyframe+empty_moov"}},
    "dash.mp4": {"muxer": {"movflags": "frag_keyframe+dash+global_sidx"}},
    "vp8.webm": VP8,
    "no-duration.webm": VP8 | {"muxer": {"live": "1"}},
    "variable-rate.mp4": {"times": UNSTEADY},
    "variable-rate.webm": VP8 | {"times": UNSTEADY},
    "dropped-frames.avi": {"times": UNSTEADY, "codec": "mpeg4", "options": {}},
    "late-start.mp4": {"times": [time + 7000 for time in STEADY]},
    "late-start.mkv": {"times": [time + 7000 for time in STEADY]},
    "trimmed.mp4": {"times": [time - 200 for time in STEADY]},
    "long-sound.mp4": {"sound": 9},
    "long-sound.mkv": {"sound": 9},
    "three-frames.mp4": {"times": STEADY[:3]},
    "two-frames.avi": {"times": STEADY[:2]},
    "one-frame.webm": VP8 | {"times": [0]},
}


@pytest.mark.parametrize("name", CLIPS)
def test_gives_the_frame_on_screen_as_decoding_everything_does(tmp_path, name):
    path = write_video(tmp_path / name, **CLIPS[name])
    everything = decode_everything(path)
    times = [time for time in CLIPS[name].get("times", STEADY) if time >= 0]  # an edit list hides the others
    assert len(everything) == len(times)
    slots = range(times[0], times[-1] + 40, 40)
    sparse = [sorted(random.Random(seed).choices(slots, k=5)) for seed in range(6)]
    for wanted in [slots, *sparse, *([slot] for slot in slots[8:27]), slots[-1:]]:
        at = [(slots.index(time) + 0.5) / len(slots) for time in wanted]
        assert numbers(read_frames(path, at), everything) == [bisect_right(times, time) - 1 for time in wanted]


def test_real_clips_equal_decoding_everything(real_data):
    paths = sorted(real_data.glob("msvd/videos/W*.avi")) + sorted(real_data.glob("msrvtt/videos/*.mp4"))[:10]
    assert len(paths) == 11
    for path in paths:
        everything = decode_everything(path)
        for count in (3, 32):
            expected = [everything[len(everything) * n // count] for n in range(count)]
            assert read_frames(path, [n / count for n in range(count)]) == expected, path.name


@pytest.fixture(scope="module")
def clip(tmp_path_factory):
    return write_video(tmp_path_factory.mktemp("video") / "concat:a clip é.mp4")


def test_bytes_and_forked_workers_give_the_same(clip):
    expected = read_frames(clip, [0, 0.5])
    with multiprocessing.get_context("fork").Pool(1) as pool:
        assert pool.apply_async(read_frames, (clip.read_bytes(), [0, 0.5])).get(timeout=20) == expected


@pytest.fixture
def decoded(monkeypatch):
    """The times of all the frames that are decoded."""
    times, decode = [], video._Player._decode

    def recording(player):
        for time, frame in decode(player):
            times.append(time)
            yield time, frame

    monkeypatch.setattr(video._Player, "_decode", recording)
    return times


@pytest.mark.parametrize("name", ["b-frames.mp4", "b-frames.mkv", "b-frames.avi", "dash.mp4", "no-duration.webm"])
def test_seeks_over_gaps_and_decodes_nothing_twice(tmp_path, decoded, name):
    path = write_video(tmp_path / name, **CLIPS[name])
    read_frames(path, [0.05, 0.55, 0.9])
    assert len(decoded) < 30
    decoded.clear()
    read_frames(path, [n / 50 for n in range(50)])
    assert len(decoded) == len(set(decoded))


def test_memory_does_not_grow_with_length(tmp_path):
    def peak(frames):
        path = write_video(tmp_path / "a.mp4", range(0, 40 * frames, 40), options={"g": "9999", "preset": "ultrafast"})
        tracemalloc.start()
        read_frames(path, [0.99])
        _, most = tracemalloc.get_traced_memory()
        tracemalloc.stop()
        return most

    assert peak(1000) < peak(200) + 20_000


@pytest.mark.parametrize("mirrored", [False, True])
@pytest.mark.parametrize("degrees", [0, 90, 180, 270])
def test_stored_rotation_is_applied(tmp_path, degrees, mirrored):
    path = write_video(tmp_path / "a.mp4", [0], prepare=lambda stream: stream.set_display_rotation(degrees, mirrored))
    expected = decode_everything(path)[0].rotate(degrees, expand=True)
    assert read_frames(path, [0]) == [expected.transpose(Image.Transpose.FLIP_LEFT_RIGHT) if mirrored else expected]


def test_wide_pixels_become_square_before_rotation(tmp_path):
    def prepare(stream):
        stream.codec_context.sample_aspect_ratio = Fraction(3, 2)
        stream.set_display_rotation(90)

    path = write_video(tmp_path / "a.mp4", [0], prepare=prepare)
    assert read_frames(path, [0])[0].size == (48, 96)
    assert read_frames(path, [0], min_side=24)[0].size == (24, 48)


@pytest.mark.parametrize(("min_side", "size"), [(25, (33, 25)), (48, (64, 48)), (224, (64, 48))])
def test_min_side_only_scales_down(clip, min_side, size):
    [small], [whole] = read_frames(clip, [0.5], min_side), read_frames(clip, [0.5])
    assert (small.size, small.mode) == (size, "RGB")
    assert np.abs(np.asarray(small.convert("L"), int) - np.asarray(whole.resize(size).convert("L"))).mean() < 5


@pytest.mark.parametrize("at", [[0.5, 0.2], [1.0], [-0.1]])
def test_wrong_fractions_are_the_callers_mistake(clip, at):
    with pytest.raises(ValueError, match="fractions"):
        read_frames(clip, at)


@pytest.mark.parametrize("kept", [0.5, 0.9])
@pytest.mark.parametrize(
    ("name", "how"),
    [("a.mp4", {}), ("a.mp4", {"muxer": {"movflags": "faststart"}}), ("a.avi", {}), ("a.mkv", {}), ("a.webm", VP8)],
)
def test_cut_off_file_is_refused_even_for_its_first_frame(tmp_path, name, how, kept):
    data = write_video(tmp_path / name, STEADY[:50], **how).read_bytes()
    with pytest.raises(BadSample, match=r"cut off|damaged"):
        read_frames(data[: int(len(data) * kept)], [0])


@pytest.mark.parametrize("name", ["a.mp4", "a.avi"])
def test_overwritten_frames_are_refused(tmp_path, name):
    data = bytearray(write_video(tmp_path / name).read_bytes())
    data[len(data) // 2 : len(data) // 2 + 3000] = bytes(3000)
    with pytest.raises(BadSample, match="damaged"):
        read_frames(bytes(data), [n / 100 for n in range(100)])


def test_a_file_whose_index_points_at_nothing_is_refused(tmp_path):
    data = write_video(tmp_path / "a.mkv", muxer={"cluster_time_limit": "400"}).read_bytes()
    last_cluster = data.rindex(b"\x1f\x43\xb6\x75")
    with pytest.raises(BadSample, match="end is missing"):
        read_frames(data[:last_cluster] + bytes(16) + data[last_cluster + 16 :], [0.5])


def test_missing_empty_and_foreign_files_are_refused(tmp_path):
    picture = io.BytesIO()
    Image.new("RGB", (8, 8)).save(picture, "PNG")
    for source, reason in [
        (tmp_path / "missing.mp4", "No such file"),
        (b"", "empty"),
        (b"<html>Not found</html>", "not an MP4"),
        (picture.getvalue(), "not an MP4"),
    ]:
        with pytest.raises(BadSample, match=reason):
            read_frames(source, [0])


@pytest.mark.parametrize("with_cover", [False, True])
def test_sound_only_file_is_refused(tmp_path, with_cover):
    with av.open(str(tmp_path / "a.mp4"), "w") as container:
        if with_cover:
            cover = container.add_stream("png", width=64, height=48, pix_fmt="rgb24")
            cover.disposition = av.stream.Disposition.attached_pic
        write_sound(container, 1)
        if with_cover:
            container.mux(cover.encode(av.VideoFrame.from_ndarray(NOISE[:, :64].copy())) + cover.encode())
    with av.open(str(tmp_path / "a.mp4")) as container:
        assert len(container.streams.video) == with_cover
    with pytest.raises(BadSample, match="no moving picture"):
        read_frames(tmp_path / "a.mp4", [0])


def test_frames_past_the_pixel_limit_are_refused(tmp_path):
    with av.open(str(tmp_path / "a.mov"), "w") as container:
        stream = container.add_stream("png", width=8000, height=5008, pix_fmt="monob")
        container.mux(stream.encode(av.VideoFrame(8000, 5008, "monob")) + stream.encode())
    with pytest.raises(BadSample, match="40,000,000 pixels"):
        read_frames(tmp_path / "a.mov", [0])


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("list.mp4", "ffconcat version 1.0\nfile other.mp4\n"),
        ("list.m3u8", "#EXTM3U\n#EXT-X-TARGETDURATION:4\n#EXTINF:4,\nother.mp4\n#EXT-X-ENDLIST\n"),
    ],
)
def test_lists_of_other_files_are_not_followed(tmp_path, name, text):
    write_video(tmp_path / "other.mp4", STEADY[:5], muxer={"movflags": "frag_keyframe+empty_moov"})
    (tmp_path / name).write_text(text)
    assert decode_everything(tmp_path / name)  # left to itself, FFmpeg follows it
    with pytest.raises(BadSample, match="not an MP4"):
        read_frames(tmp_path / name, [0])
