"""Shards behind http:// and pipe:, on a server and with commands of the tests' own."""

import asyncio
import json

import pytest
from helpers import SMALL_MODEL, history, rewound, write_shapes_shards
from server import first_then, silent

from vlp.data.media.sources import present
from vlp.data.shards import remote
from vlp.data.shards.listing import list_shards
from vlp.data.shards.reader import Shard
from vlp.data.shards.redact import redacted
from vlp.data.shards.remote import Remote
from vlp.data.shards.source import ShardSource
from vlp.errors import UserError


@pytest.fixture(autouse=True)
def no_pauses(monkeypatch):
    monkeypatch.setattr(remote, "PAUSES", (0, 0))


@pytest.fixture
def shards(tmp_path, server):
    server.serve_folder(write_shapes_shards(tmp_path / "shards", [9, 4, 7]))
    return tmp_path / "shards"


def one_epoch(pattern):
    source = ShardSource(list_shards(pattern), 4, seed=3)
    samples = (source.read(0, place) for place in range(len(source)))
    return [(present(sample.media), sample.texts) for sample in samples]


def test_remote_shards_give_the_same_epoch_as_local_ones(shards, server):
    local = one_epoch(str(shards))
    assert one_epoch(server.url + "/{00000..00002}.tar") == local
    assert one_epoch(f"pipe:cat {shards}/{{00000..00002}}.tar") == local


def test_remote_shards_are_read_under_a_running_event_loop_as_in_a_notebook(shards, server):
    async def cell():
        return one_epoch(server.url + "/{00000..00002}.tar")

    server.routes["/sizes.json"] = json.dumps({"00000.tar": 9, "00001.tar": 4, "00002.tar": 7}).encode()
    assert asyncio.run(cell()) == one_epoch(str(shards))


@pytest.mark.parametrize(("status", "attempts"), [(403, 1), (408, 3), (429, 3), (502, 3)])
def test_only_a_transient_fault_is_tried_again(server, status, attempts):
    server.routes["/a.tar"] = lambda request: request.reply(status=status)
    with pytest.raises(UserError, match=f"the server answered {status}"):
        Shard(Remote(f"{server.url}/a.tar"))
    assert server.hits["/a.tar"] == attempts


def test_published_counts_spare_the_transfers(shards, server):
    server.routes["/sizes.json"] = json.dumps({"00000.tar": 9, "00001.tar": 4}).encode()
    server.routes["/00002_stats.json"] = b'{"count": 10, "successes": 7}'
    pattern = server.url + "/{00000..00002}.tar"
    assert [shard.samples for shard in list_shards(pattern)] == [9, 4, 7]
    assert server.hits["/00000.tar"] == 0
    one_epoch(pattern)
    assert [server.hits[f"/0000{number}.tar"] for number in range(3)] == [1, 1, 1]


@pytest.mark.parametrize(
    "fault",
    [
        lambda tar: lambda request: request.reply(status=503),
        lambda tar: lambda request: request.reply(tar[:5000], headers={"Content-Length": len(tar)}),
        lambda tar: lambda request: request.reply(tar[:5120], headers={}),  # nothing but the tar says that it broke
        lambda tar: silent,
    ],
)
def test_a_broken_transfer_is_tried_again(shards, server, fault, caplog):
    tar = server.routes["/00000.tar"]
    server.routes["/00000.tar"] = first_then(fault(tar), tar)
    shard = Shard(Remote(f"{server.url}/00000.tar", timeout=1))
    assert (len(shard), shard.damage) == (9, [])
    assert "trying again" in caplog.text


def test_a_pipe_that_breaks_once_is_tried_again(shards, tmp_path):
    tar, mark = shards / "00000.tar", tmp_path / "mark"
    shard = Shard(Remote(f"pipe:if [ -e {mark} ]; then cat {tar}; else touch {mark}; head -c 5120 {tar}; fi"))
    assert (len(shard), shard.damage) == (9, [])


@pytest.mark.parametrize(
    ("command", "reason"),
    [("cat {tar}; exit 3", "status 3"), ("cat {tar}.gone | cat", "No such file"), ("sleep 60", "nothing came")],
)
def test_a_pipe_that_keeps_failing_is_reported(shards, command, reason):
    with pytest.raises(UserError, match=reason):
        Shard(Remote("pipe:" + command.format(tar=shards / "00000.tar"), timeout=0.3))


def test_a_missing_remote_shard_is_an_error_before_training(shards, server):
    server.routes["/00003_stats.json"] = b'{"successes": 5}'
    with pytest.raises(UserError, match=r"00003\.tar: the server answered 404"):
        list_shards(server.url + "/{00000..00003}.tar")


@pytest.mark.parametrize(
    "name",
    [
        "https://me:SECRET@host/a.tar",
        "https://SECRET@host/a.tar::https://host/b.tar?X-Amz-Signature=SECRET",
        "pipe:curl -H 'Authorization: Bearer SECRET' https://host/a.tar",
        "pipe:KEY=SECRET aws s3 cp s3://bucket/a.tar -",
        "pipe:curl -u me:SECRET 'https://host/a.tar?token=SECRET'",
    ],
)
def test_a_shown_name_keeps_the_shard_and_no_secret(name):
    assert "SECRET" not in redacted(name)
    assert "/a.tar" in redacted(name)


@pytest.mark.parametrize("form", ["http://me:SECRET@{host}/{names}?key=SECRET", "pipe:KEY=SECRET cat {shards}/{names}"])
def test_a_run_keeps_no_credential_and_resumes_from_a_local_copy(shards, server, tmp_path, vlp_command, form):
    write_shapes_shards(shards, [9, 4, 7], broken={2})
    server.serve_folder(shards)
    pattern = form.format(host=server.url.removeprefix("http://"), shards=shards, names="{00000..00002}.tar")
    flags = [*SMALL_MODEL, "--train.batch_size=5", "--train.log_every=1", "--train.save_every=1", "--data.workers=2"]
    log = vlp_command("pretrain", *flags, "--data.shards", pattern, "--output", tmp_path / "run").err
    assert "00000.tar" in log
    assert "SECRET" not in log
    assert not [file for file in (tmp_path / "run").rglob("*") if file.is_file() and b"SECRET" in file.read_bytes()]

    rewound(tmp_path / "run", tmp_path / "half", 2)
    vlp_command("pretrain", *flags, "--data.shards", shards, "--output", tmp_path / "half")
    assert history(tmp_path / "half") == history(tmp_path / "run")
