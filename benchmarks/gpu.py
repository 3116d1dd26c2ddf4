"""All GPU benchmarks, as one table of speeds relative to their peers. `make gpu` runs this.

    gpu.py [card] [tables|dense|pipeline]

`gpu.py sim:0` rehearses them at tiny sizes, and gives no times.
"""

import importlib.metadata
import statistics
import sys
from collections.abc import Iterator

import psutil
import torch
from common import ratios, scratch, with_tuned_malloc
from gpu_common import Comparison, free_memory

from trainkit.errors import one_line, size
from trainkit.report.text import columns

ROUNDS = 3


def measure(comparison: Comparison, rounds: int) -> dict[str, list[float] | str]:
    """The sides take turns. One that fails, as on a small card, gives its reason and leaves the others to run."""
    results: dict[str, list[float] | str] = {name: [] for name in comparison.sides}
    for _ in range(rounds):
        for name, times in results.items():
            if isinstance(times, list):
                print(f"{comparison.work}: {name}", file=sys.stderr, flush=True)
                try:
                    times.append(comparison.sides[name]())
                except Exception as error:
                    results[name] = f"{name} failed: {one_line(error)[:100]}"
                free_memory()
    return results


def rows(comparison: Comparison, results: dict[str, list[float] | str], is_real: bool) -> Iterator[list[str]]:
    for side, peer, target in comparison.ratios:
        ours, theirs, milliseconds = results[side], results[peer], ""
        if isinstance(ours, str) or isinstance(theirs, str):
            speed = ours if isinstance(ours, str) else str(theirs)
        elif is_real:
            speeds = ratios(theirs, ours)
            speed = f"{statistics.median(speeds):.3g} ({min(speeds):.3g} to {max(speeds):.3g})"
            milliseconds = " / ".join(f"{statistics.median(each) * 1e3:.4g}" for each in (ours, theirs))
        else:
            speed = "both ran"
        yield [comparison.work, side, peer, target, milliseconds, speed]


def machine(card: str) -> str:
    properties, versions = torch.cuda.get_device_properties(card), []
    for package in ("torch", "triton"):
        found = next(iter(importlib.metadata.distributions(name=package)), None)
        versions.append(f"{package} {found.version if found else 'missing'}")
    host = f"{psutil.cpu_count()} CPUs, {size(psutil.virtual_memory().total)}"
    return f"{properties.name}, {size(properties.total_memory)}; {host}; {', '.join(versions)}"


def main(card: str = "cuda:0", *parts: str) -> None:
    if (is_real := card.startswith("cuda")) and not torch.cuda.is_available():
        sys.exit("These benchmarks need a CUDA card. `benchmarks/gpu.py sim:0` rehearses them without one.")
    table, failed = [["work", "side", "peer", "target", "ms a step", "speed, times the peer's"]], False
    with scratch():
        for part in parts or ("tables", "dense", "pipeline"):
            for comparison in importlib.import_module(f"gpu_{part}").comparisons(card, tiny=not is_real):
                results = measure(comparison, ROUNDS if is_real else 1)
                table += rows(comparison, results, is_real)
                failed |= any(isinstance(each, str) for each in results.values())
    print(machine(card) if is_real else "A simulated card, whose times say nothing of a real one's.")
    print(columns(table))
    sys.exit(failed)


if __name__ == "__main__":
    with_tuned_malloc()
    main(*sys.argv[1:])
