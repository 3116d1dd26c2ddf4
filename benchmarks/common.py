"""What the benchmarks share: equal conditions for both sides, interleaved repeats, and one record of figures."""

import contextlib
import io
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

HERE = Path(__file__).parent
sys.path.insert(0, str(HERE.parent))
os.environ["PYTHONPATH"] = os.pathsep.join([str(HERE.parent), str(HERE)])
# Huge pages for large blocks, and no returning of memory between steps, which slows torch's baselines.
_MALLOC = {
    "GLIBC_TUNABLES": ":".join(
        f"glibc.malloc.{each}" for each in ("hugetlb=1", f"mmap_threshold={1 << 30}", f"trim_threshold={1 << 32}")
    ),
    "THP_MEM_ALLOC_ENABLE": "1",
}


def with_tuned_malloc() -> None:
    """Start again with the same allocator settings for trainkit and its peer."""
    if not _MALLOC.items() <= os.environ.items():
        os.execve(sys.executable, [sys.executable, *sys.argv], os.environ | _MALLOC)


@contextlib.contextmanager
def scratch() -> Iterator[None]:
    """Work in a folder that is removed afterwards. TMPDIR chooses its disk."""
    with tempfile.TemporaryDirectory(prefix="trainkit-benchmark-") as folder, contextlib.chdir(folder):
        yield


def seconds(work: Callable[[], object]) -> float:
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def interleaved(sides: Mapping[str, Callable[[], float]], repeats: int = 5, warm_up: int = 1) -> dict[str, list[float]]:
    """Each side returns its own measurement. They take turns, so that drift falls on all alike."""
    rounds = [{name: side() for name, side in sides.items()} for _ in range(warm_up + repeats)]
    return {name: [each[name] for each in rounds[warm_up:]] for name in sides}


def ratios(above: Sequence[float], below: Sequence[float]) -> list[float]:
    return [one / other for one, other in zip(above, below, strict=True)]


def report(name: str, values: Sequence[float] | float, target: str = "", detail: str = "") -> None:
    """Print a median with its range, and keep it in outputs/benchmarks.json."""
    values = values if isinstance(values, Sequence) else [values]
    figure = {
        "median": statistics.median(values),
        "low": min(values),
        "high": max(values),
        "target": target,
        "detail": detail,
    }
    spread = f" ({min(values):.4g} to {max(values):.4g})" if len(values) > 1 else ""
    print(f"{name}: {figure['median']:.4g}{spread}  {target and 'target ' + target}  {detail}", flush=True)
    record = HERE.parent / "outputs" / "benchmarks.json"
    record.write_text(
        json.dumps((json.loads(record.read_text()) if record.exists() else {}) | {name: figure}, indent=1)
    )


def quietly(*words: str, **objects: Any) -> dict[str, Any]:
    import trainkit

    with contextlib.redirect_stdout(io.StringIO()):
        return trainkit.run(*words, **objects)


def _output_of(*words: str, threads: int | None) -> bytes:
    environment = os.environ | ({"OMP_NUM_THREADS": str(threads)} if threads else {})
    return subprocess.check_output([sys.executable, "-m", "trainkit", *words], env=environment)


def in_new_process(*words: str, folder: str, threads: int | None = None) -> dict[str, Any]:
    _output_of(*words, f"hydra.run.dir={folder}", threads=threads)
    return json.loads(Path(folder, "summary.json").read_text())


def step_ends(steps: int, *words: str, threads: int | None = None) -> list[float]:
    """Seconds from starting a process to the end of each of its first steps."""
    start = time.time()
    printed = _output_of(*words, f"callbacks.clock={{_target_:common.Clock,steps:{steps}}}", threads=threads)
    return [end - start for end in json.loads(printed.splitlines()[-1])]


class Clock:
    """A callback that prints when each step ended, and ends the process before it would save a checkpoint."""

    def __init__(self, steps: int) -> None:
        self.steps, self.ends = steps, []

    def on_step(self, run: Any) -> None:
        self.ends.append(time.time())
        if run.step == self.steps:
            print(self.ends, flush=True)
            os._exit(0)
