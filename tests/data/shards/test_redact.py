"""No credential reaches an error, a log or a traceback, however the command is mistyped."""

import logging
import sys

import pytest

from vlp import cli
from vlp.data.shards import remote
from vlp.data.shards.reader import Shard
from vlp.data.shards.redact import redacted, without_credentials
from vlp.data.shards.remote import Remote
from vlp.errors import UserError

# Each is refused or redacted as text. Nothing is connected to.
NAMES = [
    "https://me:SECRET@host/a.tar",
    " https://me:SECRET@host/a.tar",
    "absent.tar :: https://host/a.tar?token=SECRET",
    "absent.tar, https://me:SECRET@host/a.tar",
    "'https://me:SECRET@host/a.tar'",
    "https:/me:SECRET@host/a.tar",
    "https//me:SECRET@host/a.tar",
    "me:SECRET@host/a.tar",
    "host/a.tar?token=SECRET",
    *(f"https://me:SECRET{mark}SECRET@host/a.tar" for mark in ("#", "?", "/", "@", " ", "::", "/#", "\\")),
    "absent.tar:: pipe:curl -u me:SECRET https://host/a.tar",
    "Pipe: curl -H 'Authorization: Bearer SECRET' https://host/a.tar",
    "pipe:curl -u me::SECRET https://host/a.tar",
]


@pytest.mark.parametrize("name", NAMES)
def test_a_mistyped_name_or_flag_shows_no_secret(vlp_command, name):
    assert "SECRET" not in redacted(name)
    assert "a.tar" in redacted(name)
    for arguments in (["check", "absent.tar", f"--shards={name}"], [name], ["pretrain", "--data.shard_", name]):
        assert "SECRET" not in vlp_command(*arguments, fails=True)


@pytest.mark.parametrize(
    "arguments",
    [
        ["--train.steps", "https://me:SECRET@host/a.tar"],
        ["--config", "https://me:SECRET@host/a.yaml"],
        ["--data.shards", "pipe:curl", "-u", "me:SECRET", "https://host/a.tar"],
        ["--data.shards", "absent.tar::me:SECRET@host/{0..1}.tar"],
    ],
)
def test_a_misplaced_name_shows_no_secret(vlp_command, tmp_path, arguments):
    message = vlp_command("pretrain", "--output", tmp_path, *arguments, fails=True)
    assert "SECRET" not in message
    assert "***" in message


@pytest.mark.parametrize(
    "line",
    [
        "shard: https://me:SECRET@host/a.tar",
        "shards: ['pipe:curl -u me:SECRET https://host/a.tar']",
        "shards: me:SECRET@host/a.tar",
        "shards: host/a.tar?token=SECRET",
        "shards: 'https://me:SECRET@host/a.tar",
        "shards: pipe:curl -H 'Authorization: SECRET' https://host/a.tar",
    ],
)
def test_a_mistake_in_a_config_file_shows_no_secret(vlp_command, tmp_path, line):
    (tmp_path / "mine.yaml").write_text(f"data:\n  {line}\n")
    assert "SECRET" not in vlp_command("pretrain", "--config", tmp_path / "mine.yaml", "--output", tmp_path, fails=True)


def test_spaces_beside_the_separator_are_not_part_of_a_name(vlp_command, server, tmp_path, capfd):
    url = server.url.replace("//", "//me:SECRET@")
    message = vlp_command("check", f"{url}/a.tar :: {url}/b.tar", "--output", tmp_path / "page.html", fails=True)
    assert (server.hits["/a.tar"], server.hits["/b.tar"]) == (1, 1)
    assert "SECRET" not in message + "".join(capfd.readouterr()) + (tmp_path / "page.html").read_text()


def test_a_command_that_repeats_a_variable_does_not_show_it(monkeypatch):
    monkeypatch.setattr(remote, "PAUSES", ())
    monkeypatch.setenv("TOKEN", "SECRET")
    with pytest.raises(UserError, match=r"cat: \*\*\*: No such file"):
        Shard(Remote("pipe:cat $TOKEN"))


def test_logs_tracebacks_and_the_recorded_command_line_show_no_secret(monkeypatch, capfd):
    def crash(arguments):
        logging.getLogger("vlp.any").warning("reading %s", arguments[1])
        raise RuntimeError(arguments[1])

    monkeypatch.setattr(cli, "_dispatch", crash)
    monkeypatch.setattr(sys, "excepthook", sys.excepthook)
    monkeypatch.setattr(sys, "argv", ["vlp", "check", NAMES[0]])
    with pytest.raises(RuntimeError, match="SECRET") as raised:  # The command itself gets the whole name.
        cli.main()
    sys.excepthook(raised.type, raised.value, raised.tb)
    shown = "https://***@host/a.tar"
    lines = capfd.readouterr().err.splitlines()
    assert (lines[0], lines[-1], sys.argv[2]) == (f"reading {shown}", f"RuntimeError: {shown}", shown)


@pytest.mark.parametrize(
    "text", ["shards/0000?.tar", "/home/me@work/a.tar::b/{0..3}.tar", "http://[::1]:80/a.tar", "http://h/a.tar?***"]
)
def test_a_name_with_no_credential_is_shown_as_it_is(text):
    assert redacted(text) == text
    assert without_credentials(f"{text}:17: it has no image", [text]) == f"{text}:17: it has no image"
