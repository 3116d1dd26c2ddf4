"""Starting a job's processes on this machine, and ending them all when one fails.

They meet through a file and talk over loopback only. Each holds a pipe to this process, and ends when it closes.
"""

import contextlib
import os
import pickle
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import cloudpickle

from trainkit.base.signals import WARNINGS, on_stop_signals
from trainkit.errors import Interrupted, TrainkitError
from trainkit.parallel.seats import LOOPBACK

_GRACE = 1.0  # seconds for the other ranks to say what they saw


class RankFailed(TrainkitError):
    """An error in the user's code, with the traceback from the process where it happened."""


class RankLost(TrainkitError):
    """A process ended or hung without reporting an error."""


class _Pickler(cloudpickle.Pickler):
    """torch leaves a parameter's hooks behind."""

    def reducer_override(self, value: Any) -> Any:
        if (torch := sys.modules.get("torch")) and isinstance(value, torch.nn.Parameter):
            from trainkit.internals import pytorch

            if pytorch.has_gradient_hooks(value):
                hooks = [list(each.values()) for each in pytorch.gradient_hooks(value)]
                return *value.__reduce_ex__(self.proto)[:2], hooks, None, None, _register
        return super().reducer_override(value)


def _register(parameter: Any, hooks: list[list[Any]]) -> None:
    (before, after), is_trained = hooks, parameter.requires_grad
    parameter.requires_grad_()
    for hook in before:
        parameter.register_hook(hook)
    for hook in after:
        parameter.register_post_accumulate_grad_hook(hook)
    parameter.requires_grad_(is_trained)


def launch(work: Callable[[Any], Any], processes: int, timeout: float) -> Any:
    """Run `work(world)` in new processes, and return the first one's result."""
    with tempfile.TemporaryDirectory(prefix="trainkit-") as name, contextlib.ExitStack() as stack:
        folder = Path(name)
        try:
            with open(folder / "work", "wb") as file:
                _Pickler(file).dump((work, timeout))
        except (TypeError, pickle.PicklingError, RuntimeError) as error:
            raise TrainkitError(
                f"The model or data cannot be sent to other processes ({error}). Name them with _target_ instead."
            ) from None
        ranks: list[subprocess.Popen[bytes]] = []
        received: list[int] = []

        def forward(number: int) -> None:
            received.append(number)
            for rank in ranks:
                rank.send_signal(number)

        stack.enter_context(on_stop_signals(forward))
        stack.callback(_end, ranks)
        ranks.extend(_start(folder, rank, processes) for rank in range(processes))
        while None in (codes := [rank.poll() for rank in ranks]) and not any(codes):
            time.sleep(0.02)
        deadline = time.monotonic() + _GRACE
        while None in [rank.poll() for rank in ranks] and time.monotonic() < deadline:
            time.sleep(0.02)
        outcomes = [_outcome(folder, index) for index in range(processes)]
        if received:
            raise Interrupted(max(received, key=WARNINGS.__contains__))
        if any(kind != "done" for kind, _ in outcomes):
            raise _cause(ranks, outcomes, timeout)
        return outcomes[0][1]


def _start(folder: Path, rank: int, processes: int) -> "subprocess.Popen[bytes]":
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    environment = {
        **os.environ,
        **{
            "RANK": str(rank),
            "LOCAL_RANK": str(rank),
            "WORLD_SIZE": str(processes),
            "LOCAL_WORLD_SIZE": str(processes),
        },
        **{"GLOO_SOCKET_IFNAME": LOOPBACK, "NCCL_SOCKET_IFNAME": LOOPBACK},
        "PYTHONPATH": os.pathsep.join([*(each or os.getcwd() for each in sys.path), str(Path(__file__).parents[2])]),
    }
    if processes > 1:
        environment.setdefault("OMP_NUM_THREADS", str(max(1, cores // processes)))
    command = [sys.executable, "-P", "-m", "trainkit.parallel.rank", str(folder)]
    # In a session of its own, a rank hears Ctrl-C once, from us.
    return subprocess.Popen(command, env=environment, stdin=subprocess.PIPE, start_new_session=True)


def _end(ranks: "list[subprocess.Popen[bytes]]") -> None:
    for rank in ranks:
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(rank.pid, signal.SIGKILL)  # its data workers too
        rank.communicate()


def _outcome(folder: Path, rank: int) -> tuple[str, Any]:
    path = folder / f"outcome{rank}"
    return pickle.loads(path.read_bytes()) if path.exists() else ("", None)


def _cause(ranks: "list[subprocess.Popen[bytes]]", outcomes: list[tuple[str, Any]], timeout: float) -> BaseException:
    for index, (kind, detail) in enumerate(outcomes):
        if kind == "interrupted":
            return Interrupted(detail)
        if kind == "refused":
            return TrainkitError(detail)
        if kind == "raised":
            return RankFailed(f"Rank {index} failed:\n{detail}" if len(ranks) > 1 else detail)
    for index, rank in enumerate(ranks):
        if rank.returncode and not outcomes[index][0]:
            how = (
                f"was killed by {signal.Signals(-rank.returncode).name}"
                if rank.returncode < 0
                else f"exited with {rank.returncode}"
            )
            return RankLost(
                f"Rank {index} {how}, so the job was ended. A SIGKILL often means that memory ran out. "
                "Resume from the last checkpoint with checkpoint.load."
            )
    silent = [str(index) for index, rank in enumerate(ranks) if rank.returncode is None]
    return RankLost(
        f"Rank {', '.join(silent) or 'to rank traffic'} did not answer within parallel.timeout={timeout:g} seconds, so "
        "the job was ended. Look for what hangs there, or raise parallel.timeout if it is only slow."
    )
