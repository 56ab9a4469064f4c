"""The downloader, against servers of the tests' own on the loopback."""

import io
import json
import threading

import pytest
import webdataset
from helpers import encoded
from PIL import Image
from server import Server, endless, first_then, silent

from vlp.data.download import client, shards
from vlp.data.download.links import Link, read_links
from vlp.data.shards.listing import list_shards

JPEG = encoded()


@pytest.fixture
def download(vlp_command, tmp_path):
    def run(urls, *flags, **options):
        (tmp_path / "links.tsv").write_text("".join(f'"a" caption {n}\t{url}\n' for n, url in enumerate(urls)))
        return vlp_command("download", tmp_path / "links.tsv", "--output", tmp_path / "out", *flags, **options)

    return run


def outcomes(tmp_path):
    return json.loads((tmp_path / "out" / "00000_stats.json").read_text())["status_dict"]


def samples(tmp_path):
    tars = sorted(map(str, (tmp_path / "out").glob("*.tar")))
    return {sample["__key__"]: sample for sample in webdataset.WebDataset(tars, shardshuffle=False)}


@pytest.mark.parametrize(
    "text",
    [
        'a 5" nail\thttp://h/1\n"wet, dog\thttps://h/2\n',
        'http://h/1\ta 5" nail\nhttps://h/2\t"wet, dog',
        '"a 5"" nail"\thttp://h/1\n"""wet, dog"\t"https://h/2"\n',
        '\ufeffMy links\r\nURL\tCaption\r\n\r\nhttp://h/1\ta 5" nail\r\n\t\r\nhttps://h/2 \t"wet, dog\r\n',
    ],
)
def test_links_are_read_in_either_order_and_quotes_are_text_unless_a_spreadsheet_added_them(tmp_path, text):
    (tmp_path / "links.tsv").write_bytes(text.encode())
    assert list(read_links(tmp_path / "links.tsv")) == [
        Link("http://h/1", 'a 5" nail'),
        Link("https://h/2", '"wet, dog'),
    ]


def test_each_kind_of_reply(download, server, tmp_path):
    def tagged(value):
        return lambda request: request.reply(JPEG, headers={"X-Robots-Tag": value})

    server.routes = {
        "/plain": JPEG,
        "/wide": encoded(Image.new("RGBA", (900, 300), "blue"), "PNG"),
        "/moved": lambda request: request.reply(status=302, headers={"Location": "/plain"}),
        "/busy": first_then(lambda request: request.reply(status=503), JPEG),
        "/for-others": tagged("googlebot: noindex, noimageindex"),
        "/preview": tagged("max-image-preview: none"),
        "/opted-out": tagged("nofollow, NoAI"),
        "/dated": tagged("unavailable_after: Friday, 25-Jun-10 15:00:00 PST, noimageindex"),
        "/html": b"<html>sorry</html>",
        "/half": JPEG[:-40],
        "/silent": silent,
        "/trickle": endless(b"x", 0.05),
        "/flood": endless(bytes(1 << 16), 0),
        "/loop": lambda request: request.reply(status=302, headers={"Location": "/loop"}),
    }
    urls = [server.url + path for path in (*server.routes, "/gone")] + [(tmp_path / "links.tsv").as_uri(), "nonsense"]
    out = download(urls, "--allow_private", "--timeout=2", "--max_bytes=100000").out
    assert out.startswith("6 of 17 links gave an image, and 11 were dead")
    assert outcomes(tmp_path) == {
        "success": 6, "opted out by X-Robots-Tag": 2, "not a readable image": 2, "timed out": 2, "too large": 1,
        "bad redirect": 1, "HTTP 404": 1, "not a web link": 2,
    }  # fmt: skip
    written = samples(tmp_path)
    assert (written["000000000"]["jpg"], written["000000000"]["txt"]) == (JPEG, b'"a" caption 0')
    assert json.loads(written["000000000"]["json"])["url"] == urls[0]
    wide = Image.open(io.BytesIO(written["000000001"]["jpg"]))
    assert (wide.size, wide.getpixel((0, 0))[2] > 250) == ((768, 256), True)  # no border
    assert list_shards(str(tmp_path / "out"))[0].samples == len(written) == 6


def test_many_requests_are_in_flight(download, server, tmp_path):
    together = threading.Barrier(40, timeout=10)
    server.routes["/a"] = lambda request: (together.wait(), request.reply(JPEG))
    download([f"{server.url}/a"] * 40, "--allow_private", "--retries=0")
    assert outcomes(tmp_path) == {"success": 40}


def test_it_goes_on_from_the_shards_that_are_whole(download, server, tmp_path):
    server.routes = {f"/{number}": JPEG for number in range(7)}
    urls, flags = [server.url + path for path in server.routes], ["--allow_private", "--samples_per_shard=3"]
    download(urls, *flags)
    (tmp_path / "out" / "00001.tar").rename(tmp_path / "out" / "00001.part")
    assert download(urls, *flags).out.startswith("7 of 7")
    assert [server.hits[path] for path in server.routes] == [1, 1, 1, 2, 2, 2, 1]
    assert sorted(samples(tmp_path)) == [f"{number:09d}" for number in range(7)]
    assert "was made from other links" in download(urls[::-1], *flags, fails=True)


def test_a_dead_network_is_not_recorded_as_dead_links(download, server, tmp_path, monkeypatch):
    monkeypatch.setattr(shards, "MAX_SILENT_HOSTS", 2)
    with Server() as other:
        server.routes["/a"] = other.routes["/a"] = silent
        urls = [f"{server.url}/a", f"{other.url}/a"]
        assert "network seems to be down" in download(
            urls, "--allow_private", "--timeout=.2", "--retries=0", fails=True
        )
    assert not list((tmp_path / "out").glob("0*"))


def test_no_link_is_followed_to_this_machine_unless_that_is_allowed(download, server, tmp_path):
    server.routes["/a"] = JPEG
    hosts = ("127.0.0.1", "localhost", "[::ffff:127.0.0.1]", "2130706433", "0x7f.1", "me@127.0.0.1")
    urls = [f"http://{host}:{server.server_port}/a" for host in hosts]
    assert "--allow_private" in download(urls, fails=True)
    assert not server.hits
    download(urls, "--allow_private")
    assert outcomes(tmp_path)["success"] >= 3


def test_nor_is_a_redirect(download, server, tmp_path, monkeypatch):
    monkeypatch.setattr(client, "is_public", lambda host: host == "127.0.0.1")
    with Server("127.0.0.2") as inner:
        inner.routes["/a"] = server.routes["/a"] = JPEG
        server.routes["/in"] = lambda request: request.reply(status=302, headers={"Location": f"{inner.url}/a"})
        download([f"{server.url}/a", f"{server.url}/in"])
        assert not inner.hits
    assert outcomes(tmp_path) == {"success": 1, "private address": 1}


def test_which_addresses_are_public():
    """This only classifies text; nothing is connected to."""
    private = "10.1.2.3 192.168.0.1 169.254.1.1 100.64.0.1 0.0.0.0 224.0.0.1 ::1 fd00::1 fe80::1 fec0::1 2002:a00:1::"
    assert not any(map(client.is_public, [*private.split(), "::ffff:10.0.0.1", "64:ff9b::a00:1", "::10.0.0.1"]))
    assert all(map(client.is_public, ["93.184.216.34", "2606:2800:220:1::1", "64:ff9b::5db8:d822"]))


def test_the_real_file_has_a_link_and_a_caption_on_every_line(real_data):
    links = list(read_links(real_data / "conceptual_captions" / "cc3m_validation_2000.tsv"))
    assert len(links) == 2000
    assert all(link.url.startswith("http") and link.caption for link in links)
