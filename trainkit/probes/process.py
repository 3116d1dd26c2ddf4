"""Running a probe in a child process, where nothing that it changes can be seen by the training process."""

import contextlib
import fcntl
import gc
import logging
import os
import pickle
import signal
import stat
import subprocess
import sys
import tempfile
import threading
import traceback
import warnings
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from trainkit.base.memory import lazy_zeros
from trainkit.errors import TrainkitError, one_line
from trainkit.internals import pytorch, storages
from trainkit.plan.shape_only import is_forgotten

T = TypeVar("T")
U = TypeVar("U")
_kept: list[Any] = []  # in the child: what must not be destroyed there, because its threads are gone


class ProbeFailed(Exception):
    """The model's own code raised, or its process died. The cause holds the traceback."""


def in_child_process(work: Callable[[T], U], prepare: Callable[[], T]) -> U:
    """Run `work(prepare())` in a child process, and return its result. Raises TrainkitError or ProbeFailed."""
    try:
        return _forked(lambda: work(prepare()))
    except ProbeFailed as failure:
        if not pytorch.is_fork_refusal(failure):
            raise
    return _forked(lambda: _in_new_interpreter(work, prepare()))


def _forked(work: Callable[[], U]) -> U:
    with tempfile.TemporaryFile() as answer, _read_positions_kept():
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", DeprecationWarning)  # about our other threads, which the child never uses
            child = os.fork()
        if not child:
            _run_as_child(work, answer)
        try:
            status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
        except BaseException:
            os.kill(child, signal.SIGKILL)
            os.waitpid(child, 0)
            raise
        answer.seek(0)
        return _unpacked(answer.read(), status)


def _run_as_child(work: Callable[[], Any], answer: Any) -> None:
    try:
        _isolate()
        # OpenMP's threads did not survive the fork, and only a new thread starts others.
        thread = threading.Thread(target=lambda: answer.write(_packed(work)))
        thread.start()
        thread.join()
        answer.flush()
    finally:
        os._exit(0)


def _isolate() -> None:
    """Keep the child from printing, logging, using a card, or talking to the other ranks."""
    gc.freeze()  # finalizers of the parent's garbage could remove its files
    _kept.extend([sys.stdout, sys.stderr, dist.group.WORLD])
    sys.stdout = sys.stderr = open(os.devnull, "w")  # noqa: SIM115 - for the rest of the process
    for descriptor in (1, 2):
        os.dup2(sys.stdout.fileno(), descriptor)
    logging.disable()
    dist.group.WORLD = None
    torch.cuda.is_available = torch.xpu.is_available = lambda: False  # type: ignore[assignment]


def _packed(work: Callable[[], Any]) -> bytes:
    try:
        return pickle.dumps((work(), None))
    except (TrainkitError, ProbeFailed) as error:
        return pickle.dumps((None, error))
    except BaseException as error:
        failure = ProbeFailed(f"{type(error).__name__}: {one_line(error)[:200]}")
        failure.add_note(traceback.format_exc())
        return pickle.dumps((None, failure))


def _unpacked(packed: bytes, status: int) -> Any:
    if not packed:
        raise ProbeFailed(f"its process ended with status {status}")
    result, error = pickle.loads(packed)
    if error:
        raise error
    return result


@contextlib.contextmanager
def _read_positions_kept() -> Iterator[None]:
    """Restore the positions of open files afterwards, since a forked child shares them."""
    positions = {}
    for descriptor in map(int, os.listdir("/dev/fd")):
        with contextlib.suppress(OSError):  # the listing's own
            is_read_only = fcntl.fcntl(descriptor, fcntl.F_GETFL) & os.O_ACCMODE == os.O_RDONLY
            if is_read_only and stat.S_ISREG((found := os.fstat(descriptor)).st_mode):
                positions[descriptor] = found.st_ino, os.lseek(descriptor, 0, os.SEEK_CUR)
    try:
        yield
    finally:
        for descriptor, (inode, position) in positions.items():
            with contextlib.suppress(OSError):
                if os.fstat(descriptor).st_ino == inode:
                    os.lseek(descriptor, position, os.SEEK_SET)


def _in_new_interpreter(work: Callable[[T], U], given: T) -> U:
    """Run a probe where a fork won't do. The model must be picklable, and goes through a pipe."""
    project = os.path.dirname(os.path.dirname(os.path.dirname(__file__)))
    paths = [*(path or os.getcwd() for path in sys.path), project]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(paths), "CUDA_VISIBLE_DEVICES": ""}
    with tempfile.TemporaryFile() as answer:
        command = [sys.executable, "-P", "-c", _SCRIPT, str(answer.fileno())]
        with subprocess.Popen(command, env=environment, stdin=subprocess.PIPE, pass_fds=[answer.fileno()]) as child:
            assert child.stdin
            storages.send((work, given), child.stdin, is_forgotten)
        answer.seek(0)
        return _unpacked(answer.read(), child.returncode)


_SCRIPT = "import sys; from trainkit.probes.process import answer_from_pipe; answer_from_pipe(int(sys.argv[1]))"


def answer_from_pipe(answer_descriptor: int) -> None:
    def allocate(length: int) -> torch.UntypedStorage:
        return lazy_zeros([length], torch.uint8, huge_pages=False).untyped_storage()

    def work() -> Any:
        with open(sys.stdin.fileno(), "rb", closefd=False) as pipe:
            function, given = storages.receive(pipe, allocate)
        return function(given)

    with open(answer_descriptor, "wb") as answer:
        answer.write(_packed(work))
