import gzip
import json
import tarfile

import pytest
import webdataset
from helpers import encoded, write_shapes_shards, write_tar

from vlp.data.media.sources import present
from vlp.data.shards.listing import list_shards
from vlp.data.shards.reader import Shard
from vlp.data.shards.source import ShardSource
from vlp.data.shards.tar import members
from vlp.errors import BadSample, UserError

JPEG = encoded()


def texts(sample):
    return tuple(caption.text for caption in sample.texts)


def captions_by_key(path):
    shard = Shard(path)
    samples = [shard.read(number) for number in range(len(shard))]
    assert all(present(sample.media) == JPEG for sample in samples)
    return {sample.key.removeprefix(f"{path}:"): texts(sample) for sample in samples}


def walked(path):
    damage = []
    with path.open("rb") as file:
        return [(name.decode(), *span) for name, *span in members(file.fileno(), damage)], damage


@pytest.mark.parametrize("format", [tarfile.USTAR_FORMAT, tarfile.GNU_FORMAT, tarfile.PAX_FORMAT])
def test_the_walk_finds_what_tarfile_finds(tmp_path, format):
    names = ["a.jpg", "d" * 90 + "/" + "n" * 60 + ".txt", "café 猫.txt", "empty.txt"]
    path = write_tar(tmp_path / "a.tar", [(name, "x" * 511 * (3 - size)) for size, name in enumerate(names)], format)
    with tarfile.open(path) as tar:
        assert walked(path) == ([(member.name, member.offset_data, member.size) for member in tar], [])


@pytest.mark.parametrize(
    ("damage", "reason", "left"),
    [
        (lambda tar: tar[:1538], "cut off", "0"),
        (lambda tar: tar[:1024], "cut off", "0"),  # exactly between two members
        (lambda tar: tar[:1030] + b"X" + tar[1031:], "damaged header at byte 1,024", "02"),
        (lambda tar: tar[:1024] + bytes(512) + tar[1536:], "damaged header at byte 1,024", "02"),
        (lambda tar: b"X" + tar[1:], "damaged header at byte 0", "12"),
        (lambda tar: gzip.compress(tar) + bytes(512), "not an uncompressed tar", ""),
    ],
)
def test_damage_is_named_and_costs_only_what_it_hit(tmp_path, damage, reason, left):
    path = write_tar(tmp_path / "a.tar", [(f"{number}.txt", "text") for number in range(3)], tarfile.USTAR_FORMAT)
    path.write_bytes(damage(path.read_bytes()))
    found, (fault,) = walked(path)
    assert reason in fault
    assert "".join(name[0] for name, *_ in found) == left


def test_shards_as_people_really_have_them(tmp_path):
    path = write_tar(
        tmp_path / "a.tar",
        [
            ("./far.JPEG", JPEG),
            ("./._far.JPEG", b"resource fork"),
            ("v1.2.png", JPEG),
            ("v1.2.txt", "dots"),
            ("v1.3.png", JPEG),
            ("v1.3.TXT", "\ufeffone\r\ntwo\r\n"),
            ("j.webp", JPEG),
            ("j.json", json.dumps({"caption": "only here"})),
            ("j.mask.png", b"not the picture"),
            ("j.pyd", b"never opened"),
            ("list.jpg", JPEG),
            ("list.txt", "first"),
            ("list.json", json.dumps({"captions": ["first", "second"]})),
            ("w.image.jpg", JPEG),
            ("w.caption.txt", "by the first dot"),
            ("n.jpg", JPEG),
            ("n.txt", "two\nlines"),
            ("n.json", json.dumps({"caption": "two\nlines"})),
            ("./far.txt", "not adjacent"),
        ],
    )
    assert captions_by_key(path) == {
        "./far": ("not adjacent",),
        "v1.2": ("dots",),
        "v1.3": ("one", "two"),
        "j": ("only here",),
        "list": ("first", "second"),
        "w": ("by the first dot",),
        "n": ("two\nlines",),
    }


def test_a_repeated_key_loses_no_sample(tmp_path):
    path = write_tar(tmp_path / "a.tar", [("k.jpg", JPEG), ("k.txt", "one"), ("k.jpg", JPEG), ("k.txt", "two")])
    assert list(captions_by_key(path).values()) == [("one",), ("two",)]


def test_the_real_shard_reads_as_webdataset_reads_it(real_data):
    path = real_data / "conceptual_captions" / "cc12m-train-0000.tar"
    records = webdataset.WebDataset(str(path), shardshuffle=False)
    stock = [(record["jpg"], (record["txt"].decode(),)) for record in records]
    shard = Shard(path)
    assert [(present(sample.media), texts(sample)) for sample in map(shard.read, range(len(shard)))] == stock


@pytest.mark.parametrize("pattern", ["", "*.tar", "{00000..00002}.tar", "00000.tar::{folder}/0000[012].tar"])
def test_shards_are_named_in_any_usual_way(tmp_path, pattern):
    folder = write_shapes_shards(tmp_path / "my shards", [3, 1, 2])
    shards = list_shards(f"{folder}/{pattern.replace('{folder}', str(folder))}")
    assert [(path.name, count) for path, count in shards] == [("00000.tar", 3), ("00001.tar", 1), ("00002.tar", 2)]
    assert len(list(folder.iterdir())) == 3  # counts are cached away from the data


@pytest.mark.parametrize(("pattern", "named"), [("{00000..00002}.tar", "00002.tar"), ("x*.tar", r"x\*.tar")])
def test_a_missing_shard_is_named(tmp_path, pattern, named):
    with pytest.raises(UserError, match=f"no shard is at .*{named}"):
        list_shards(f"{write_shapes_shards(tmp_path, [1, 1])}/{pattern}")


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a_stats.json", {"count": 9, "successes": 7}),
        ("sizes.json", {"a.tar": 7}),
        ("_info.json", {"splits": {"train": {"filenames": ["a.tar"], "shard_lengths": [7]}}}),
    ],
)
def test_counts_come_from_the_writers_files_without_opening_a_shard(tmp_path, name, content):
    (tmp_path / "a.tar").write_bytes(b"not opened")
    (tmp_path / name).write_text(json.dumps(content))
    assert list_shards(str(tmp_path))[0].samples == 7


def test_a_changed_shard_is_counted_again(tmp_path):
    assert list_shards(str(write_shapes_shards(tmp_path, [2])))[0].samples == 2
    assert list_shards(str(write_shapes_shards(tmp_path, [5])))[0].samples == 5


def test_a_wrong_count_file_loses_nothing_in_silence(tmp_path):
    write_shapes_shards(tmp_path, [3])

    def read_all(stated):
        (tmp_path / "sizes.json").write_text(json.dumps({"00000.tar": stated}))
        source = ShardSource(list_shards(str(tmp_path)), 2, seed=0)
        return [source.read(0, place) for place in range(stated)]

    with pytest.raises(BadSample, match="holds only 3 samples"):
        read_all(4)
    with pytest.raises(UserError, match="holds 3 samples but its count file says 2"):
        read_all(2)
