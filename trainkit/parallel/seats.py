"""Which rank another launcher has made this process: torchrun or any that speaks env://, srun, or submitit."""

import os
import re
import sys
from dataclasses import dataclass

from trainkit.config.schema import ParallelConfig
from trainkit.errors import TrainkitError

LOOPBACK = "lo0" if sys.platform == "darwin" else "lo"  # the network interface
_INTERACTIVE = 2**32 - 16  # SLURM's step numbers from here on are no steps of srun


@dataclass(frozen=True)
class Seat:
    """A process's rank, the number of ranks, and where they meet."""

    launcher: str
    rank: int
    size: int
    node: int = 0
    address: str = "env://"

    @classmethod
    def of_torchrun(cls) -> "Seat":
        return cls("torchrun", _number("RANK"), _number("WORLD_SIZE"), _number("GROUP_RANK"))


def _number(*names: str) -> int:
    name = next((each for each in names if each in os.environ), "")
    if not (value := os.environ.get(name, "0")).isdecimal():
        raise TrainkitError(f"The environment variable {name} is {value!r}, but must be a number. Correct it.")
    return int(value)


def under_torchrun() -> bool:
    return "TORCHELASTIC_RUN_ID" in os.environ or {"RANK", "WORLD_SIZE", "MASTER_ADDR"} <= os.environ.keys()


def given_seat(parallel: ParallelConfig) -> Seat | None:
    """This process's rank, if a launcher gave it one. Without DDP, SLURM's tasks are separate jobs."""
    if under_torchrun():
        seat: Seat | None = Seat.of_torchrun()
    else:
        seat = (_of_submitit() or _of_srun(parallel)) if parallel.mode == "ddp" else None
    return seat if seat and seat.size > 1 else None


def _of_submitit() -> Seat | None:
    if "SUBMITIT_LOCAL_NTASKS" not in os.environ:
        return None
    address = _address("127.0.0.1", _number("SUBMITIT_LOCAL_JOB_ID"))
    return Seat("submitit", _number("SUBMITIT_LOCAL_GLOBALRANK"), _number("SUBMITIT_LOCAL_NTASKS"), 0, address)


def _of_srun(parallel: ParallelConfig) -> Seat | None:
    """The rank under srun. A batch script or an interactive shell has SLURM's variables too, but is no rank."""
    env, step = os.environ, _number("SLURM_STEP_ID", "SLURM_STEPID")
    if "SLURM_PROCID" not in env or "SLURM_PTY_PORT" in env or step >= _INTERACTIVE:
        return None
    if env.keys().isdisjoint({"SLURM_STEP_ID", "SLURM_STEPID"}) and (
        env.get("ENVIRONMENT") == "BATCH" or parallel.processes > 1
    ):
        return None
    nodes = env.get("SLURM_STEP_NODELIST") or env.get("SLURM_JOB_NODELIST") or env.get("SLURM_NODELIST", "127.0.0.1")
    first = re.sub(r"\[(\d+)[^]]*\]", r"\1", nodes).partition(",")[0]  # of node[03-05,09],other
    address = _address(first, 16 * _number("SLURM_JOB_ID", "SLURM_JOBID") + step)
    size = _number("SLURM_STEP_NUM_TASKS", "SLURM_NTASKS")
    return Seat("srun", _number("SLURM_PROCID"), size, _number("SLURM_NODEID"), address)


def _address(host: str, job: int) -> str:
    """Where ranks meet. Jobs that share a node get different ports, below those that the system hands out."""
    return f"tcp://{os.environ.get('MASTER_ADDR', host)}:{os.environ.get('MASTER_PORT', 15000 + job % 15000)}"
