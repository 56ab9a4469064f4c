"""The downloader's columns, its second run over a folder, and the files that it must leave alone."""

import json

import pytest
from helpers import encoded

from vlp.data.download import shards
from vlp.data.download.links import Link, read_links
from vlp.data.shards import writer as shard_writer
from vlp.data.shards.reader import Shard
from vlp.errors import UserError

JPEG = encoded()
DOG = [Link("http://h/1", "a dog")]


def table(folder, text):
    (folder / "links.tsv").write_text(text)
    return folder / "links.tsv"


@pytest.mark.parametrize(
    "text",
    [
        "url\tid\tcaption\nhttp://h/1\t17\ta dog\n",
        "My links\nSAMPLE_ID\tTEXT\tWIDTH\tURL\n17\ta dog\t640\thttp://h/1\n",
        'page_url\timage_url\t"Alt Text"\nhttp://h/page\thttp://h/1\ta dog\n',
        "url\ttitle\tcaption\nhttp://h/1\tRex\ta dog\n",
        "link\tlabel\nhttp://h/1\ta dog\n",
        "a dog\thttp://h/1\tdog,pet\t0.9,0.8\n",
    ],
)
def test_the_header_says_which_columns_to_take(tmp_path, text):
    assert list(read_links(table(tmp_path, text))) == DOG


@pytest.mark.parametrize(
    ("text", "message", "columns"),
    [
        (
            "url\ttitle\tdescription\nhttp://h/1\tRex\ta dog\n",
            "--caption_column one of title, desc",
            (None, "description"),
        ),
        ("url\tlabel\tnote\nhttp://h/1\tRex\ta dog\n", "--caption_column one of label, note", (None, "note")),
        ("http://h/1\t17\ta dog\n", "no header; give --caption_column", (None, "3")),
        ("small\tlarge\tcaption\nhttp://h/0\thttp://h/1\ta dog\n", "--url_column one of small, large", ("large", None)),
    ],
)
def test_unclear_columns_are_refused_until_a_flag_chooses(tmp_path, text, message, columns):
    with pytest.raises(UserError, match=message):
        read_links(table(tmp_path, text))
    assert list(read_links(tmp_path / "links.tsv", *columns)) == DOG


@pytest.fixture
def download(vlp_command, server, tmp_path):
    """Six links in two shards: link 1 is gone for good, and the server is too busy for links 2 and 4."""
    server.routes = {"/0": JPEG, "/3": JPEG, "/5": JPEG}
    server.routes["/2"] = server.routes["/4"] = lambda request: request.reply(status=503)
    rows = "".join(f"{server.url}/{number}\t{number}\tdog {number}\n" for number in range(6))
    links = table(tmp_path, f"url\tid\tcaption\n{rows}")
    flags = ["--output", tmp_path / "out", "--allow_private", "--retries=0", "--samples_per_shard=3"]
    return lambda *more, **options: vlp_command("download", links, *flags, *more, **options)


def captions(folder):
    opened = [Shard(tar) for tar in folder.glob("*.tar")]
    return sorted(shard.captions(number)[0] for shard in opened for number in range(len(shard)))


def as_the_first_release_left_it(folder):
    for file in folder.glob("*_stats.json"):
        stats = json.loads(file.read_text())
        del stats["retry_keys"]
        file.write_text(json.dumps(stats))


@pytest.mark.parametrize("first_release", [False, True])
def test_a_second_run_gets_the_links_that_an_outage_lost(download, server, tmp_path, vlp_command, first_release):
    assert download().out.startswith("3 of 6")
    if first_release:
        as_the_first_release_left_it(tmp_path / "out")
    server.routes["/2"] = server.routes["/4"] = JPEG
    for _ in range(2):
        assert download().out.split() == "5 of 6 links gave an image, and 1 were dead 1 HTTP 404".split()  # noqa: SIM905
    assert [server.hits[f"/{number}"] for number in range(6)] == [1, 1 + first_release, 2, 1, 2, 1]
    assert captions(tmp_path / "out") == ["dog 0", "dog 2", "dog 3", "dog 4", "dog 5"]
    assert "5 usable" in vlp_command("check", tmp_path / "out", "--output", tmp_path / "check.html").out


def test_a_shard_that_gains_nothing_is_not_written_again(download, tmp_path):
    download()
    before = {file.name: file.stat().st_ino for file in (tmp_path / "out").glob("*.tar")}
    assert download().out.startswith("3 of 6")
    assert {file.name: file.stat().st_ino for file in (tmp_path / "out").glob("*.tar")} == before
    assert not list((tmp_path / "out").glob("*.part"))


def test_a_kill_between_a_shard_and_its_count_file_is_mended(download, server, tmp_path, monkeypatch):
    def fail(*_):
        raise OSError("killed")

    download()
    server.routes["/2"] = server.routes["/4"] = JPEG
    with monkeypatch.context() as patch:
        patch.setattr(shard_writer, "write_stats", fail)
        download("--connections=1", fails=True)
    assert download().out.startswith("5 of 6")
    assert (len(captions(tmp_path / "out")), server.hits["/2"]) == (5, 2)
    assert json.loads((tmp_path / "out" / "00000_stats.json").read_text())["successes"] == 2


def test_hosts_that_stay_silent_are_not_taken_for_a_dead_network(download, server, monkeypatch):
    server.routes["/2"] = lambda request: server.closing.wait()
    download("--timeout=1")
    monkeypatch.setattr(shards, "MAX_SILENT_HOSTS", 1)
    assert "timed out" in download("--timeout=.2").out


def test_the_first_releases_wrong_captions_are_refused_before_any_request(download, server, tmp_path):
    download("--caption_column=id")
    as_the_first_release_left_it(tmp_path / "out")
    (tmp_path / "out" / "00000.tar").unlink()
    server.hits.clear()
    assert "first two columns whatever the header said" in download(fails=True)
    assert not server.hits


@pytest.mark.parametrize("name", ["00001.tar", "00001.part", "00001_stats.json"])
def test_a_users_file_is_refused_before_any_request(download, server, tmp_path, name):
    (tmp_path / "out").mkdir()
    (tmp_path / "out" / name).write_text('{"mine": 1}')
    assert name in download(fails=True)
    assert (tmp_path / "out" / name).read_text() == '{"mine": 1}'
    assert not server.hits


def test_a_shard_keeps_a_link_without_its_credentials(vlp_command, server, tmp_path):
    server.routes["/a"] = JPEG
    link = server.url.replace("//", "//me:{0}@") + "/a?id=7&X-Amz-Signature={0}"
    links = table(tmp_path, f"a dog\t{link.format('SECRET')}\n")
    vlp_command("download", links, "--output", tmp_path / "out", "--allow_private")
    stored = (tmp_path / "out" / "00000.tar").read_bytes()
    assert b"SECRET" not in stored
    assert link.format("***").replace("me:", "").encode() in stored
