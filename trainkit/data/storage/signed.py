"""Ranges of S3 objects through signed URLs. A request costs a tenth of the processor time that S3's client needs.

This is only a short cut. Whatever it does not get at once is left to the client, which retries and explains.
"""

import collections
import contextlib
import functools
import http.client
import ssl
import time
import urllib.parse
import urllib.request

from trainkit.addresses import Address

_RENEWAL = 300  # seconds for which a signature is used, and for which a server that refuses one is left alone
_TIMEOUT = 15  # seconds of silence


class SignedRequests:
    def __init__(self) -> None:
        self._idle: dict[str, list[http.client.HTTPConnection]] = collections.defaultdict(list)  # by host
        self._refused: set[tuple[str, int]] = set()  # hosts, each with the period in which it did
        self._url = functools.lru_cache(1024)(_signed_url)

    def read_into(self, address: Address, tag: object, memory: memoryview, start: int) -> bool:
        """Returns whether the reply was whole, and was from the version with that ETag."""
        period = int(time.monotonic() // _RENEWAL)
        url = self._url(address, period)
        if not url or (url.netloc, period) in self._refused:
            return False
        try:
            connection = self._idle[url.netloc].pop()
        except IndexError:
            connection = _connection(url)
        try:
            wanted = f"{start}-{start + len(memory) - 1}"
            reply = _reply(connection, url, f"bytes={wanted}")
            is_range = reply.status == 206 and reply.getheader("Content-Range", "").startswith(f"bytes {wanted}/")
            is_same = reply.getheader("ETag", "").strip('"') == tag
            if is_range and is_same and reply.readinto(memory) == len(memory) and not reply.read():
                self._idle[url.netloc].append(connection)
                return True
            if reply.status in (301, 307, 400, 401, 403):
                self._refused.add((url.netloc, period))
            reply.close()
        except ssl.SSLCertVerificationError:  # the client may have been given other authorities
            self._refused.add((url.netloc, period))
        except (OSError, http.client.HTTPException):
            pass
        connection.close()
        return False

    def close(self) -> None:
        for connections in self._idle.values():
            while connections:
                connections.pop().close()


def _signed_url(address: Address, period: int) -> urllib.parse.SplitResult | None:
    if not (signed := address.signed(2 * _RENEWAL)):
        return None
    url = urllib.parse.urlsplit(signed)
    return None if _needs_proxy(url.scheme, url.netloc) else url


@functools.cache
def _needs_proxy(scheme: str, host: str) -> bool:
    return scheme in urllib.request.getproxies() and not urllib.request.proxy_bypass(host)


@functools.cache
def _tls() -> ssl.SSLContext:
    return ssl.create_default_context()


def _connection(url: urllib.parse.SplitResult) -> http.client.HTTPConnection:
    if url.scheme == "https":
        return http.client.HTTPSConnection(url.netloc, timeout=_TIMEOUT, context=_tls())
    return http.client.HTTPConnection(url.netloc, timeout=_TIMEOUT)


def _reply(
    connection: http.client.HTTPConnection, url: urllib.parse.SplitResult, wanted: str
) -> http.client.HTTPResponse:
    def ask() -> http.client.HTTPResponse:
        connection.request("GET", f"{url.path}?{url.query}", headers={"Range": wanted})
        return connection.getresponse()

    if connection.sock:
        with contextlib.suppress(ConnectionError):  # servers close connections that have been idle
            return ask()
        connection.close()
    return ask()
