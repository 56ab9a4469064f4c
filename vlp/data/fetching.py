"""Remote shards and the downloader share this account of why a fetch fails, and of when it is tried again."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, TypeVar

Result = TypeVar("Result")

# The downloader stores these reasons in its count files, and a later run reads them.
TIMED_OUT = "timed out"
UNREACHABLE = "cannot connect"
BROKEN = "broken transfer"
TOO_LARGE = "too large"
PRIVATE = "private address"
NOT_A_LINK = "not a web link"


class FetchError(Exception):
    """A fetch failed. The `reason` is one of a few, so that failures can be counted, and the `detail` says more."""

    def __init__(self, reason: str, detail: str | None = None) -> None:
        super().__init__(detail or reason)
        self.reason = reason


def is_transient(reason: str) -> bool:
    """Return whether a fetch that failed for this reason may work a moment later."""
    return reason in (TIMED_OUT, UNREACHABLE, BROKEN, "HTTP 408", "HTTP 429") or reason.startswith("HTTP 5")


def status_error(status: int, phrase: str | None) -> FetchError:
    """Return the error for an HTTP reply that does not hold the file."""
    return FetchError(f"HTTP {status}", f"the server answered {status} {phrase}")


@contextmanager
def as_fetch_errors() -> Iterator[None]:
    """Turn what aiohttp raises into a `FetchError`. Its own messages are dropped, since they can hold credentials."""
    import aiohttp

    try:
        yield
    except TimeoutError:
        raise FetchError(TIMED_OUT) from None
    except aiohttp.ClientConnectorCertificateError:
        raise FetchError("bad certificate or TLS") from None
    except aiohttp.ClientConnectorError as error:  # This includes a TLS handshake that breaks off.
        raise FetchError(PRIVATE if PRIVATE in str(error.os_error) else UNREACHABLE, error.strerror) from None
    except (aiohttp.TooManyRedirects, aiohttp.RedirectClientError):
        raise FetchError("bad redirect") from None
    except ValueError:
        raise FetchError(NOT_A_LINK, "it is not a valid URL") from None
    except (aiohttp.ClientError, OSError) as error:
        detail = getattr(error, "strerror", None) or f"the transfer broke ({type(error).__name__})"
        raise FetchError(BROKEN, detail) from None


def with_retries(
    attempt: Callable[..., Result],
    pauses: Sequence[float],
    before_pause: Callable[[object, float], None] = lambda error, pause: None,
) -> Callable[..., Result]:
    """Wrap a function or a coroutine function, so that a transient `FetchError` is followed by another attempt.

    There is one retry for each of the `pauses`, which are in seconds. After that, the last error is raised.
    """
    import tenacity

    def report(state: Any) -> None:
        before_pause(state.outcome.exception(), state.upcoming_sleep)

    return tenacity.retry(
        retry=tenacity.retry_if_exception(lambda error: isinstance(error, FetchError) and is_transient(error.reason)),
        stop=tenacity.stop_after_attempt(1 + len(pauses)),
        wait=tenacity.wait_chain(*map(tenacity.wait_fixed, pauses or [0])),
        before_sleep=report,
        reraise=True,
    )(attempt)
