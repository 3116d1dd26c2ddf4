"""Ranges of S3 objects through signed URLs. A request costs a tenth of the processor time that S3's client needs.

This is only a short cut. Whatever it does not get at once is left to the client, which retries and explains.
"""

import collections
import contextlib
import functools
import itertools
import socket
import ssl
import time
import urllib.parse
import urllib.request

from trainkit.addresses import Address

_RENEWAL = 300  # seconds for which a signature is used, and for which a server that refuses one is left alone
_TIMEOUT = 15  # seconds of silence
_LONGEST_LINE, _MOST_LINES = 1 << 16, 100  # of a reply's head
_Head = tuple["_Connection", str, dict[str, str]]  # where the body waits, the status, and the headers


class _Connection:
    """`http.client` reads headers with a parser for e-mail, which takes longer than a range takes to arrive."""

    def __init__(self, url: urllib.parse.SplitResult) -> None:
        is_secure = url.scheme == "https"
        plain = socket.create_connection((url.hostname, url.port or (443 if is_secure else 80)), _TIMEOUT)
        self._socket = _tls().wrap_socket(plain, server_hostname=url.hostname) if is_secure else plain
        self.replies = self._socket.makefile("rb")

    def ask(self, url: urllib.parse.SplitResult, wanted: str) -> _Head:
        host = url.netloc.removesuffix(":443" if url.scheme == "https" else ":80")  # as it was signed
        request = f"GET {url.path}?{url.query} HTTP/1.1\r\nHost: {host}\r\nRange: bytes={wanted}\r\n\r\n"
        try:
            self._socket.sendall(request.encode())
            lines = iter(lambda: self.replies.readline(_LONGEST_LINE).decode("latin-1").strip(), "")
            if not (head := list(itertools.islice(lines, _MOST_LINES))) or len(head) == _MOST_LINES:
                raise ConnectionError("there is no reply")
        except OSError:
            self.close()
            raise
        pairs = (line.partition(":") for line in head[1:])
        return self, head[0].partition(" ")[2][:3], {name.lower(): value.strip() for name, _, value in pairs}

    def close(self) -> None:
        self.replies.close()
        self._socket.close()


class SignedRequests:
    def __init__(self) -> None:
        self._idle: dict[str, list[_Connection]] = collections.defaultdict(list)  # by host
        self._refused: set[tuple[str, int]] = set()  # hosts, each with the period in which it did
        self._url = functools.lru_cache(1024)(_signed_url)

    def read_into(self, address: Address, tag: object, memory: memoryview, start: int) -> bool:
        """Returns whether the reply was whole, and was from the version with that ETag."""
        period = int(time.monotonic() // _RENEWAL)
        url = self._url(address, period)
        if not url or (url.netloc, period) in self._refused:
            return False
        wanted, connection, is_whole = f"{start}-{start + len(memory) - 1}", None, False
        try:
            connection, status, headers = self._ask(url, wanted)
            is_range = status == "206" and headers.get("content-range", "").startswith(f"bytes {wanted}/")
            is_plain = headers.get("content-length") == str(len(memory)) and "transfer-encoding" not in headers
            is_same = headers.get("etag", "").strip('"') == tag
            is_whole = is_range and is_plain and is_same and connection.replies.readinto(memory) == len(memory)
            if is_whole and "close" not in headers.get("connection", "").lower():
                self._idle[url.netloc].append(connection)
                return True
            if status in ("301", "307", "400", "401", "403"):
                self._refused.add((url.netloc, period))
        except ssl.SSLCertVerificationError:  # the client may have been given other authorities
            self._refused.add((url.netloc, period))
        except OSError:
            pass
        if connection:
            connection.close()
        return is_whole

    def _ask(self, url: urllib.parse.SplitResult, wanted: str) -> _Head:
        with contextlib.suppress(IndexError, ConnectionError, ssl.SSLEOFError):  # servers close idle connections
            return self._idle[url.netloc].pop().ask(url, wanted)
        return _Connection(url).ask(url, wanted)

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
