"""Files at an fsspec address, such as s3://bucket/key. Passing faults are retried, and lasting ones are named."""

import copy
import os
import re
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

from trainkit.errors import TrainkitError, one_line

T = TypeVar("T")
_PAUSES = 0.2, 1.0, 3.0  # seconds between attempts, in each of which the client may retry by itself
_PART = 8 << 20  # bytes. s3fs holds ten parts of each file at once, by default of 50 MB. S3 takes up to 10,000.
_EXTRAS = {"s3": "s3", "s3a": "s3", "gs": "gcs", "gcs": "gcs"}
_OBJECT_STORES = {*_EXTRAS, "az", "abfs", "memory"}  # where a file appears only once it is whole


def is_address(path: object) -> bool:
    return isinstance(path, str) and bool(re.match(r"[a-zA-Z][a-zA-Z0-9+.-]*(::.*)?://", path))


class Missing(TrainkitError):
    """There is no such file or bucket."""


class Denied(TrainkitError):
    """There are no credentials, or they lack a right."""


class Address:
    def __init__(self, text: str, key: str) -> None:
        """`key` is the setting that gave it, for messages. A local path is an address too."""
        self.text, self.key = text.rstrip("/"), key
        self.protocol = text.partition("://")[0] if is_address(text) else "file"
        self.clients: dict[int, Any] = {}  # by process, since a client does not survive a fork

    def __str__(self) -> str:
        return self.text

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"clients": {}}

    def at(self, text: str) -> "Address":
        """Another address on the same storage, which shares this one's connections."""
        other = copy.copy(self)
        other.text, other.clients = text, self.clients
        return other

    def __truediv__(self, name: str) -> "Address":
        return self.at(f"{self.text}/{name}")

    @property
    def name(self) -> str:
        return self.text.rpartition("/")[2]

    @property
    def parent(self) -> "Address":
        return self.at(self.text.rpartition("/")[0])

    @property
    def is_object_store(self) -> bool:
        return self.protocol in _OBJECT_STORES

    @property
    def _is_s3(self) -> bool:
        return _EXTRAS.get(self.protocol) == "s3"

    def _client(self) -> Any:
        if os.getpid() not in self.clients:
            import fsspec

            if self.protocol in _EXTRAS and re.match(r"\w+://[^\s/:@]+:\S*@", self.text):  # the client would print them
                raise TrainkitError(
                    f"{self.key} has credentials in its address, which a bucket's client does not take from there. "
                    "Put them where it looks, such as AWS_ACCESS_KEY_ID."
                )
            options: dict[str, Any] = {"auto_mkdir": True} if self.protocol == "file" else {"use_listings_cache": False}
            if self._is_s3:  # URLs would otherwise get an old kind of signature, which newer buckets refuse
                own = fsspec.config.conf.get(self.protocol, {}).get("config_kwargs", {})
                options["config_kwargs"] = {"signature_version": "s3v4", "max_pool_connections": 64} | own
            try:
                self.clients[os.getpid()] = fsspec.url_to_fs(self.text, skip_instance_cache=True, **options)[0]
            except (ImportError, ValueError) as error:
                extra = _EXTRAS.get(self.protocol)
                fix = f'Install the extra: pip install ".[{extra}]".' if extra else "Give one that fsspec can open."
                raise TrainkitError(f"{self.key}: cannot open {self} ({one_line(error)}). {fix}") from None
        return self.clients[os.getpid()]

    def attempt(self, verb: str, action: Callable[[Any, str], T]) -> T:
        """Call `action(file system, path)` until it works, or fails for good."""
        client = self._client()
        for pause in (*_PAUSES, None):
            try:
                return action(client, self.text)
            except FileNotFoundError as error:
                raise Missing(f"{self.key}: cannot {verb} {self}: {_reason(error)}. Check the address.") from None
            except TrainkitError:
                raise
            except Exception as error:  # each client has its own kinds
                is_denied = isinstance(error, PermissionError) or "Credential" in type(error).__name__
                if is_denied or pause is None:
                    fix = "the credentials and their rights" if is_denied else "the network, and the storage's endpoint"
                    kind = Denied if is_denied else TrainkitError
                    raise kind(f"{self.key}: cannot {verb} {self}: {_reason(error)}. Check {fix}.") from None
                time.sleep(pause)
        raise AssertionError

    def details(self) -> dict[str, Any] | None:
        """What fsspec tells of this file or folder, if it is there."""
        try:
            return self.attempt("read", lambda client, path: client.info(path))
        except Missing:
            return None

    def signed(self, seconds: int) -> str | None:
        """For S3, a URL from which anyone may read the object for so long. It must not be written down."""
        return self.attempt("read", lambda client, path: client.sign(path, seconds)) if self._is_s3 else None

    def files(self, prefix: str = "") -> dict[str, dict[str, Any]]:
        """fsspec's details of each file below this folder, by its path from here. A file itself is under "".

        Paths that do not start with `prefix` may be left out.
        """
        import fsspec

        narrowed = {"prefix": prefix} if prefix and self.protocol in _EXTRAS else {}

        def find(client: Any, path: str) -> dict[str, dict[str, Any]]:
            root = fsspec.core.strip_protocol(path)
            found = client.find(path, detail=True, **narrowed).items()
            return {name.removeprefix(root).lstrip("/"): each for name, each in found if each["type"] == "file"}

        try:
            return self.attempt("list", find)
        except Missing:
            return {}

    def read(self, start: int | None = None, stop: int | None = None) -> bytes:
        return self.attempt("read", lambda client, path: client.cat_file(path, start=start, end=stop))

    def read_if_there(self) -> bytes | None:
        try:
            return self.read()
        except Missing:
            return None

    def write(self, contents: bytes) -> None:
        self.attempt("write", lambda client, path: client.pipe_file(path, contents))

    def download(self, file: Path) -> None:
        parts = {"chunksize": _PART} if self._is_s3 else {}
        self.attempt("download", lambda client, path: client.get_file(path, str(file), **parts))

    def upload(self, file: Path) -> None:
        parts = {"chunksize": max(_PART, file.stat().st_size // 9_999)} if self._is_s3 else {}

        def send(client: Any, path: str) -> None:
            try:
                client.put_file(str(file), path, **parts)
            except FileNotFoundError as error:  # the client repeats a slow upload's last request, which then fails
                raise ConnectionError(error) if "NoSuchUpload" in str(error.__cause__) else error from None

        self.attempt("write", send)

    def remove(self) -> None:
        try:
            self.attempt("remove", lambda client, path: client.rm_file(path))
        except Missing:
            return

    def rename(self, other: "Address") -> None:
        if self.is_object_store:  # in two steps, each of which can be tried again
            other.attempt("write", lambda client, path: client.cp_file(self.text, path))
            self.remove()
        else:
            other.attempt("write", lambda client, path: client.mv(self.text, path))


def _reason(error: Exception) -> str:
    return one_line(error)[:300]
