"""`vlp shard` beside another one, and after a kill."""

import subprocess
import sys

import pytest
from helpers import encoded

from vlp.data.records import Captioned, CaptionRecord
from vlp.data.shards.listing import list_shards
from vlp.data.shards.writer import Encoded, ShardWriter, write_shards
from vlp.errors import UserError

SAMPLE = Encoded(Captioned(1, "a.jpg", (CaptionRecord("a dog"),)), encoded())


def names(folder):
    return sorted(path.name for path in folder.iterdir())


def test_a_second_command_is_refused_and_the_first_finishes(tmp_path):
    (tmp_path / "a.jpg").write_bytes(encoded())
    (tmp_path / "captions.csv").write_text("file,caption\na.jpg,a cat\n")
    command = [sys.executable, "-m", "vlp", "shard", tmp_path / "captions.csv", "--split=all"]

    def samples():
        yield from [SAMPLE] * 2
        second = subprocess.run([*command, "--output", tmp_path / "out"], capture_output=True, text=True, check=False)
        assert (second.returncode, "another job is writing" in second.stderr) == (1, True)
        yield SAMPLE

    write_shards(samples(), tmp_path / "out", samples_per_shard=1)
    assert [shard.samples for shard in list_shards(str(tmp_path / "out"))] == [1, 1, 1]


def cut_short_while_moving(folder, monkeypatch):
    publish = ShardWriter.publish

    def publish_all_but_the_last(writer, *arguments):
        if writer.name == "00002.tar":
            raise KeyboardInterrupt
        publish(writer, *arguments)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(ShardWriter, "publish", publish_all_but_the_last)
        write_shards([SAMPLE] * 3, folder, samples_per_shard=1)


def cut_short_in_the_first_release(folder, monkeypatch):
    write_shards([SAMPLE] * 3, folder, samples_per_shard=1)
    (staging := folder / ".unfinished-abc").mkdir()
    (folder / "00000.tar").rename(staging / "00000.part")
    (folder / "00000_stats.json").rename(staging / "00000_stats.json")


@pytest.mark.parametrize("cut_short", [cut_short_while_moving, cut_short_in_the_first_release])
def test_part_of_a_set_is_refused_until_it_is_written_again(tmp_path, vlp_command, monkeypatch, cut_short):
    cut_short(folder := tmp_path / "out", monkeypatch)
    for pattern in (folder, folder / "*.tar", folder / "00001.tar"):
        assert "only some of its shards" in vlp_command("check", pattern, "--output", tmp_path / "a.html", fails=True)
    pretrain = ["pretrain", "--data.shards", folder, "--output", tmp_path / "run"]
    assert "only some of its shards" in vlp_command(*pretrain, fails=True)

    write_shards([SAMPLE] * 3, folder, samples_per_shard=3)
    assert names(folder) == ["00000.tar", "00000_stats.json"]
    assert [shard.samples for shard in list_shards(str(folder))] == [3]


def test_a_users_files_stay_though_they_are_named_like_ours(tmp_path):
    (tmp_path / ".unfinished-essays").mkdir()
    for name in (".unfinished-essays/a.txt", ".lock", "00000_stats.json"):
        (tmp_path / name).write_text("mine")
    with pytest.raises(UserError, match=r"00000_stats\.json, which this command did not write"):
        write_shards([SAMPLE], tmp_path, samples_per_shard=1)
    (tmp_path / "00000_stats.json").unlink()
    write_shards([SAMPLE], tmp_path, samples_per_shard=1)
    assert names(tmp_path) == [".lock", ".unfinished-essays", "00000.tar", "00000_stats.json"]
