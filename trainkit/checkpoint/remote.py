"""A run folder at an address: which checkpoints it has, and fetching them."""

import os
import re
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import TypeVar

from trainkit.addresses import Address, Missing
from trainkit.base.files import replacing
from trainkit.checkpoint import manifest
from trainkit.checkpoint.blocks import Damaged
from trainkit.checkpoint.manifest import MANIFEST, Manifest

T = TypeVar("T")
_AT_ONCE = 4  # files; a large one also travels in several parts at once


def in_threads(action: Callable[[T], object], items: Iterable[T]) -> None:
    with ThreadPoolExecutor(_AT_ONCE) as threads:
        list(threads.map(action, items))


def download(address: Address, path: Path) -> None:
    with replacing(path) as aside:
        address.download(aside)


class RemoteCheckpoints:
    """A checkpoints/ folder as one listing saw it. A checkpoint counts once its manifest is there."""

    def __init__(self, address: Address) -> None:
        self.address, self.files = address, set(address.files())
        found = (re.fullmatch(rf"(step-(\d+))/{MANIFEST}", file) for file in self.files)
        self.names = [match[1] for match in sorted(filter(None, found), key=lambda match: int(match[2]))]

    def manifest(self, name: str) -> Manifest:
        file = self.address / name / MANIFEST
        return manifest.parse(file.read(), str(file))

    def pointed_at(self, link: str) -> str | None:
        """The checkpoint that `last` or `best` names."""
        name = (self.address / link).read().decode(errors="replace").strip() if link in self.files else None
        return name if name in self.names else None

    def is_in(self, folder: Path, name: str) -> bool:
        """Whether a local checkpoints/ folder has this very checkpoint."""
        try:
            return manifest.read(folder / name / MANIFEST) == self.manifest(name)
        except Damaged:
            return False

    def fetch(self, name: str, folder: Path, with_bases: bool = False) -> None:
        """Download what a local folder lacks of a checkpoint, and perhaps all of those that it points to."""
        listed = self.manifest(name)
        for base in manifest.needs(listed) & set(self.names) if with_bases else ():
            self.fetch(base, folder)
        files = [os.path.normpath(f"{name}/{file}") for file in listed["files"]]
        if outside := [file for file in files if file.startswith(("..", "/"))]:
            raise Damaged(str(self.address / name / MANIFEST), f"names {outside[0]}, which is outside its run")
        try:
            lacking = (file for file in files if not (folder / file).exists())
            in_threads(lambda file: download(self.address / file, folder / file), lacking)
        except Missing as missing:
            raise Damaged(str(self.address / name), f"lacks a file ({missing})") from None
        download(self.address / name / MANIFEST, folder / name / MANIFEST)
