"""Kill two processes at 30 random moments, each time with the loss of the run folder. The run must end bit-identical.

The mirror is on the tests' S3 server, which fails and drops some requests. To use another server instead, give a bucket
there, as in `lost_machines.py 30 s3://bucket`, with its endpoint and keys in the environment.
"""

import contextlib
import os
import random
import shutil
import sys
import time
import uuid

from common import HERE, report, scratch
from kills import KILLS_PER_RUN, finish, prepare, start


def kill(folder: str, mirror: str, moments: random.Random) -> bool:
    """Returns whether the run was still going."""
    ranks = start(folder, 2, mirror)
    while ranks[0].is_alive() and not os.path.exists("started"):
        time.sleep(0.005)
    time.sleep(moments.uniform(0, 1.5))
    for rank in ranks:
        rank.kill()
        rank.join()
    assert {rank.exitcode for rank in ranks} <= {0, -9} or ranks[0].exitcode == -9, open(f"{folder}.errors").read()  # noqa: SIM115
    shutil.rmtree(folder)
    return ranks[0].exitcode == -9


def unreliable_bucket(stack: contextlib.ExitStack) -> str:
    sys.path.append(str(HERE.parent / "tests"))
    import s3

    server = stack.enter_context(s3.Server())
    os.environ.update(server.environment)
    bucket = server.new_bucket()
    server.misbehave(failing=0.01, dropping=0.01)
    return str(bucket)


if __name__ == "__main__":
    wanted, moments = int(sys.argv[1]) if sys.argv[1:] else 30, random.Random(0)
    with scratch(), contextlib.ExitStack() as stack:
        bucket = sys.argv[2] if sys.argv[2:] else unreliable_bucket(stack)
        prepare(moments)
        expected, kills, runs, identical = finish("unbroken", 2), 0, 0, 0
        while kills < wanted:
            runs += 1
            mirror = f"checkpoint.mirror={bucket}/{uuid.uuid4().hex}"
            kills += sum(kill(f"run{runs}", mirror, moments) for _ in range(min(2 * KILLS_PER_RUN, wanted - kills)))
            identical += finish(f"run{runs}", 2, mirror) == expected
        report(
            "lost machines/share of runs that end bit-identical", identical / runs, "1", f"{runs} runs, {kills} kills"
        )
