"""Fetching one image from a stranger's link."""

import ipaddress
import re
import socket
from dataclasses import dataclass
from typing import Any

import aiohttp

from vlp.version import __version__

SUCCESS = "success"
PRIVATE, TIMED_OUT, UNREACHABLE, BROKEN = "private address", "timed out", "cannot connect", "broken transfer"
_OPT_OUTS = {"noai", "noimageai", "noindex", "noimageindex", "none"}
_CRAWLER = re.compile(r"\s*(?!max-|unavailable_after)([a-z*][\w-]*)\s*:")
_TRANSLATED = ipaddress.ip_network("64:ff9b::/96")  # NAT64


class Dead(Exception):
    """A link that gives no image. The reason is one of a few, so that they can be counted."""

    def __init__(self, reason: str) -> None:
        self.reason = reason


def is_passing(reason: str) -> bool:
    """Return whether a link that was dead for this reason may be alive a moment later."""
    return reason in (TIMED_OUT, UNREACHABLE, BROKEN, "HTTP 408", "HTTP 429") or reason.startswith("HTTP 5")


def may_work_later(reason: str) -> bool:
    """Return whether another run may get the image: after an outage, or with --allow_private."""
    return is_passing(reason) or reason == PRIVATE


@dataclass(frozen=True)
class Limits:
    seconds: float = 20
    max_bytes: int = 30_000_000
    allow_private: bool = False


def open_session(limits: Limits) -> aiohttp.ClientSession:
    """It keeps no cookies, and uses neither the user's `.netrc` nor a proxy, behind which no address can be checked."""
    return aiohttp.ClientSession(
        connector=aiohttp.TCPConnector(limit=0, socket_factory=None if limits.allow_private else _public_socket),
        timeout=aiohttp.ClientTimeout(total=limits.seconds),
        cookie_jar=aiohttp.DummyCookieJar(),
        headers={"User-Agent": f"Mozilla/5.0 (compatible; vlp/{__version__})"},
    )


async def fetch(session: aiohttp.ClientSession, url: str, limits: Limits) -> bytes:
    if not url.lower().startswith(("http://", "https://")):
        raise Dead("not a web link")
    try:
        async with session.get(url) as reply:
            return await _body(reply, limits.max_bytes)
    except TimeoutError:
        raise Dead(TIMED_OUT) from None
    except aiohttp.ClientSSLError:
        raise Dead("bad certificate or TLS") from None
    except aiohttp.ClientConnectorError as error:
        raise Dead(PRIVATE) if PRIVATE in str(error.os_error) else Dead(UNREACHABLE) from None
    except (aiohttp.TooManyRedirects, aiohttp.RedirectClientError):
        raise Dead("bad redirect") from None
    except ValueError:
        raise Dead("not a web link") from None
    except (aiohttp.ClientError, OSError):
        raise Dead(BROKEN) from None


async def _body(reply: aiohttp.ClientResponse, max_bytes: int) -> bytes:
    if reply.status != 200:
        raise Dead(f"HTTP {reply.status}")
    if any(map(_opts_out, reply.headers.getall("X-Robots-Tag", ()))):
        raise Dead("opted out by X-Robots-Tag")
    body = bytearray()
    while max(len(body), reply.content_length or 0) <= max_bytes:
        if not (piece := await reply.content.readany()):
            return bytes(body)
        body += piece
    raise Dead("too large")


def _opts_out(header: str) -> bool:
    """Rules may be meant for one crawler, as in `googlebot: noindex, nofollow`; some have a value of their own."""
    applies = True
    for rule in header.lower().split(","):
        if crawler := _CRAWLER.match(rule):
            applies, rule = crawler[1] in ("vlp", "*"), rule[crawler.end() :]
        if applies and ":" not in rule and _OPT_OUTS.intersection(rule.split()):
            return True
    return False


def is_public(host: str) -> bool:
    try:
        address = ipaddress.ip_address(host)
    except ValueError:  # such as 2130706433, which the system would read as an address
        return False
    if isinstance(address, ipaddress.IPv6Address):
        translated = ipaddress.IPv4Address(address.packed[-4:]) if address in _TRANSLATED else None
        address = address.ipv4_mapped or address.sixtofour or translated or address
    site_local = getattr(address, "is_site_local", False)
    return address.is_global and not (address.is_multicast or address.is_reserved or site_local)


def _public_socket(target: tuple[Any, ...]) -> socket.socket:
    """Every connection passes here with the address that it will really use: after DNS, and after each redirect."""
    family, kind, protocol, _, (host, *_) = target
    if not is_public(host):
        raise OSError(PRIVATE)
    return socket.socket(family, kind, protocol)
