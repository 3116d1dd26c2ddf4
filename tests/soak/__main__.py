import argparse
import itertools
import os
import random
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

os.environ.update(CUDA_VISIBLE_DEVICES="", OMP_NUM_THREADS="1")

import interpreters
from ranks import Ranks

import trainkit
from soak import __doc__, jobs
from soak.faults import FAULTS
from soak.trial import failure


def smallest(job, told, ranks):
    """Take things out of a failing job for as long as it fails, or for two minutes."""
    deadline, tried = time.monotonic() + 120, set()
    while time.monotonic() < deadline and (other := next((e for e in jobs.simpler(job) if repr(e) not in tried), None)):
        tried.add(repr(other))
        if still := failure(other, ranks):
            job, told = other, still
    return job, told


def soak(options, ranks):
    deadline, failed = time.monotonic() + 60 * options.minutes, 0
    for count, seed in enumerate(itertools.count(options.seed), 1):
        job = jobs.draw(seed)
        if told := failure(job, ranks):
            job, told = (job, told) if options.stop else smallest(job, told, ranks)
            print(f"Seed {seed} fails, job {count} of this soak:\n{jobs.describe(job)}\n{told}", flush=True)
            failed += 1
        if time.monotonic() > deadline or (failed and options.stop):
            print(f"{count - failed} passed, {failed} failed (seeds {options.seed} to {seed})")
            return failed


def plant(options):
    missed = 0
    for name, (file, right, wrong) in FAULTS.items():
        with tempfile.TemporaryDirectory() as folder:
            for part in ("trainkit", "conf", "recipes"):
                shutil.copytree(Path(trainkit.__file__).parents[1] / part, Path(folder, part))
            path = Path(folder, "trainkit", file)
            path.write_text(path.read_text().replace(right, wrong))
            command = [sys.executable, "-m", "soak", "--stop", f"--seed={options.seed}", f"--minutes={options.minutes}"]
            environment = os.environ | {"PYTHONPATH": os.pathsep.join([folder, str(Path(__file__).parents[1])])}
            told = subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True).stdout
        found = told.startswith("Seed")
        print(f"{name}: {told.partition(':')[0] if found else 'NOT FOUND'}", flush=True)
        missed += not found
    return missed


if __name__ == "__main__":
    parser = argparse.ArgumentParser("make soak ARGS=...", description=__doc__)
    parser.add_argument("--minutes", type=float, default=5, help="0 runs one job")
    parser.add_argument("--seed", type=int, default=random.randrange(10**9), help="of the first job")
    parser.add_argument("--stop", action="store_true", help="at the first failure, without making it smaller")
    parser.add_argument("--plant", action="store_true", help="plant each fault of faults.py, and look for it")
    options = parser.parse_args()
    if options.plant:
        sys.exit(bool(plant(options)))
    os.environ["PYTHONPATH"] = os.pathsep.join(map(os.path.abspath, sys.path))
    with interpreters.served() as python, Ranks(2, python) as two, Ranks(3, python) as three:
        sys.exit(bool(soak(options, {2: two.run, 3: three.run})))
