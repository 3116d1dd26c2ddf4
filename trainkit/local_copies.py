"""A command works on local files. What its config names by address is fetched before it, or sent after it."""

import contextlib
import logging
import os
import re
import socket
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

from trainkit import redaction
from trainkit.addresses import Address, is_address
from trainkit.base.files import scratch_folder
from trainkit.base.nested import leaves
from trainkit.base.world import World
from trainkit.checkpoint import from_mirror, mirror
from trainkit.checkpoint.manifest import MANIFEST, STATE
from trainkit.checkpoint.remote import RemoteCheckpoints, download, in_threads
from trainkit.checkpoint.weights import encoding_beside, extra_beside, inputs_beside
from trainkit.config.schema import Config
from trainkit.data.storage import listing
from trainkit.errors import TrainkitError
from trainkit.outputs import protection

log = logging.getLogger(__name__)
_LAST_TO_APPEAR = "config.json", "adapter_config.json"  # without which no library loads a folder


@contextlib.contextmanager
def localized(config: Config, run_folder: Path, world: World) -> Iterator[Config]:
    """The config with local paths. Messages and stored settings still show the addresses."""
    with contextlib.ExitStack() as stack:
        stack.callback(redaction.copies.clear)
        start = config.checkpoint
        for name in (name for name in ("load", "weights", "extend") if is_address(getattr(start, name))):
            address = Address(getattr(start, name), f"checkpoint.{name}")
            is_mirror = name == "load" and config.command == "train" and str(address) == str(start.mirror).rstrip("/")
            local: dict[str, Any] = {name: "auto" if is_mirror else _fetched(address, world, stack)}
            start = replace(start, **local)
        if start.mirror and (config.command == "train" or start.load == "auto"):
            local_mirror = _on_this_machine(Address(start.mirror, mirror.KEY))
            if local_mirror and (
                run_folder.is_relative_to(local_mirror) or Path(local_mirror).is_relative_to(run_folder)
            ):
                raise TrainkitError(
                    f"{mirror.KEY}={start.mirror} holds the run folder, or is inside it. Give a folder of its own."
                )
            load = from_mirror.resume_from(Address(start.mirror, mirror.KEY), run_folder, start.load, world)
            start = replace(start, load=load)
        export, output = config.export, config.output
        if is_address(export.since):
            export = replace(export, since=_fetched(Address(str(export.since), "export.since"), world, stack))
        if output and is_address(output) and config.command in ("predict", "export", "convert"):
            target = Address(output, "output")
            output = _on_this_machine(target) or stack.enter_context(_sent_afterwards(target, config, world))
        yield replace(config, checkpoint=start, export=export, output=output)


def _on_this_machine(address: Address) -> str | None:
    """The path behind an address such as file://a, which is then written and protected like any other."""
    import fsspec

    return fsspec.core.strip_protocol(str(address)) if address.protocol in ("file", "local") else None


def _fetched(address: Address, world: World, stack: contextlib.ExitStack) -> str:
    """One process on each machine downloads, into a folder that goes with the command."""

    def fetch() -> tuple[str, str, str] | None:
        if world.local_rank:
            return None
        log.info(f"Fetching {address}.")
        folder = stack.enter_context(scratch_folder())
        path, origin = _fetch(address, folder)
        return str(path), str(folder), str(origin)

    machines = world.gather((socket.gethostname(), world.node))
    found = world.together(fetch)[machines.index(machines[world.rank])]
    assert found is not None
    path, folder, origin = found
    redaction.copies[folder] = origin
    return path


def _fetch(address: Address, folder: Path) -> tuple[Path, Address]:
    """Returns the path of the checkpoint or weights, and the address that the folder then stands for."""
    files = address.files()
    if (address.name in ("last", "best") and address.parent.name == "checkpoints") or "manifest.json" in files:
        remote = RemoteCheckpoints(address.parent)
        name = address.name if "manifest.json" in files else remote.pointed_at(address.name)
    elif "" in files:  # weights, and what an export puts beside them
        own = Path(address.name)
        for name in (own.name, encoding_beside(own).name, extra_beside(own).name, "adapter_config.json"):
            if (address.parent / name).files():
                download(address.parent / name, folder / name)
        return folder / address.name, address.parent
    elif "adapter_config.json" in files:
        in_threads(lambda name: download(address / name, folder / name), (e for e in files if e.startswith("adapter_")))
        return folder, address
    else:
        remote = RemoteCheckpoints(address / "checkpoints" if address.name != "checkpoints" else address)
        name = remote.names[-1] if remote.names else None
    if not name:
        raise TrainkitError(
            f"{address.key}={address} {'holds no checkpoint' if files else 'does not exist'}. Give a run's "
            "checkpoint.mirror, or one checkpoint such as <mirror>/checkpoints/best."
        )
    remote.fetch(name, folder)
    return folder / name, remote.address


@contextlib.contextmanager
def _sent_afterwards(output: Address, config: Config, world: World) -> Iterator[str]:
    world.first(lambda: _check(output, config))
    with scratch_folder() as folder:
        redaction.copies[str(folder)] = str(output.parent)
        yield str(folder / output.name)
        world.first(lambda: _send(folder, output))


def _check(output: Address, config: Config) -> None:
    """Refuse an output that would replace what is needed, or that cannot be reached, before the work is done."""
    data, start, there = config.data, config.checkpoint, output.files()
    named = [data.train, data.val, data.test, start.weights, [each.vocabulary for each in data.fields.values()]]
    for each in (each.rstrip("/") for each in leaves(named) if is_address(each)):
        if _is_among(output, each) and (there or str(output) == each):
            raise TrainkitError(f"output={output} is among the job's inputs, and would be overwritten. Choose another.")
    if output.name in protection.OF_A_RUN and (output.parent / "checkpoints").files():
        raise TrainkitError(f"output={output} is among the files of the run in {output.parent}. Choose another name.")
    if _is_in_a_run(output) or there.keys() - {""}:
        raise TrainkitError(f"output={output} is a folder with files, or is in a checkpoint. Choose another name.")
    probe = output.parent / f".{output.name}.partial"
    probe.write(b"")
    probe.remove()


def _is_in_a_run(output: Address) -> bool:
    """In one of a run's own folders, or in a checkpoint that has been copied out of it."""
    if re.search(r"/checkpoints/(step-|shared/|last$|best$)|/\.hydra/|/tensorboard/events\.", str(output)):
        return True
    return all((output.parent / name).files() for name in (MANIFEST, STATE))


def _is_among(output: Address, pattern: str) -> bool:
    """Whether a file, a folder or a glob takes in this address. A storage may go by several protocols."""
    path, pattern = str(output).partition("://")[2], pattern.partition("://")[2]
    return path == pattern or bool(listing.matching([path], pattern))


def _send(folder: Path, output: Address) -> None:
    """Upload the output and all beside it. A reader never finds a part of it, or old files with new ones."""
    names = [os.path.relpath(path, folder) for path in folder.rglob("*") if path.is_file()]
    names.sort(key=lambda name: name == output.name or Path(name).name in _LAST_TO_APPEAR)
    kinds = (encoding_beside, inputs_beside, extra_beside) if output.name.endswith(".safetensors") else ()
    beside = (kind(Path(output.name)).name for kind in kinds)
    stale = [name for name in beside if name not in names and (output.parent / name).files()]
    if len(names) == 1 and output.is_object_store and not stale:
        return output.upload(folder / output.name)
    asides = {name: output.parent / f".{name.replace('/', '-')}.partial" for name in names}
    try:
        in_threads(lambda name: asides[name].upload(folder / name), names)
        for name in (names[-1], *stale) if len(names) > 1 or stale else ():
            (output.parent / name).remove()
        for name in names:
            asides[name].rename(output.parent / name)
    except TrainkitError:
        with contextlib.suppress(TrainkitError):
            in_threads(Address.remove, asides.values())
        raise
