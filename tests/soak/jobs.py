"""What a random job is, how one is drawn from a seed, and how a failing one is made smaller."""

import dataclasses
import random
from dataclasses import dataclass, replace

FILES = "csv", "parquet", "hdf5"
OPTIMIZERS = {  # with an eps that keeps rounding errors in tiny gradients from growing
    "SGD": {"lr": 0.1, "momentum": 0.8},
    "AdamW": {"lr": 0.02, "eps": 1e-3, "weight_decay": 0.1},
    "Adagrad": {"lr": 0.05, "eps": 1e-3},
    "RMSprop": {"lr": 0.005, "eps": 1e-3, "centered": True},
}


@dataclass(frozen=True)
class Leg:
    """One command that trains, with the layout that it has, and what is then done with its checkpoint."""

    steps: int = 2
    start: str = "auto"  # how it follows the leg before: auto, from_run, signal (as auto, after SIGTERM) or extend
    processes: int = 1
    cards: tuple = ()  # pairs of a module and its card
    offload: tuple = ()  # pairs of a module and what of it stays on the host
    data_parallel: bool = False
    micro_batches: int = 1
    pipeline: bool = False
    shard: tuple = ()
    recompute: bool = False
    every: int = 1
    then: str = ""  # predict, evaluate or export


@dataclass(frozen=True)
class Job:
    legs: tuple = (Leg(),)
    tables: tuple = ()  # the rows, width and bag size of each; 0 is no bag
    rule: str = "sgd"
    tie: bool = False
    frozen: str = ""
    branch: bool = False
    norm: bool = False  # a batch norm
    level: bool = False  # forward sets a buffer from the weights, which changes only after some steps
    hooked: bool = False  # a hook on a weight clips its gradient
    wide: bool = False  # it has a module that is large enough for DDP's buckets
    aloof: bool = False  # it fails in a forked child, as a model does that needs its card
    thaw: int = 0  # after this step, a callback unfreezes the frozen module
    half: bool = False  # the tables are bf16
    by_address: bool = False  # the files are named by one
    masked: bool = False  # the loss is a mean over some of the rows
    lightning: bool = False
    source: str = "dataset"
    samples: int = 16
    batch_size: int = 8
    shuffle: bool = False
    optimizer: str = "SGD"
    schedule: bool = False
    clip: float | None = None
    ema: bool = False
    mirror: bool = False  # the run folder is then lost before each `auto`
    meddle: int = 0  # after this step, a callback changes some weights through `.data`


def draw(seed):
    pick = random.Random(seed)

    def chance(share):
        return pick.random() < share

    tables = tuple(
        (pick.choice([5, 37, 101, 260]) + index, pick.choice([1, 3, 8]), pick.choice([0, 0, 3]))
        for index in range(pick.choice([0, 1, 2, 2, 3]))
    )
    source = pick.choice(["dataset", "loader", "stream", *FILES])
    job = Job(
        tables=tables,
        rule=pick.choice(["sgd", "adagrad", "rowwise_adagrad", "adam"]),
        tie=chance(0.4),
        frozen=pick.choice(["", "", "first", *["tables.t0"] * bool(tables)]),
        branch=chance(0.5),
        masked=chance(0.3),
        half=bool(tables) and chance(0.1),
        by_address=source in FILES and chance(0.25),
        lightning=chance(0.2),
        source=source,
        samples=pick.choice([13, 41, 150]),
        batch_size=pick.choice([3, 5, 8, 13]),
        shuffle=source in ("dataset", *FILES) and chance(0.3),
        optimizer=pick.choice(list(OPTIMIZERS)),
        schedule=chance(0.3),
        clip=pick.choice([None, None, 0.3]),
        ema=not tables and chance(0.4),
        mirror=chance(0.25),
        meddle=pick.choice([0, 0, 2, 3]),
    )
    is_steady = job.batch_size >= 8 and job.samples % job.batch_size >= 5  # few rows' statistics magnify rounding
    job = replace(job, meddle=0) if job.half else job  # rounding would change which weights it picks
    job = replace(job, norm=is_steady and chance(0.6), thaw=pick.choice([0, 2]) * (job.frozen == "first"))
    legs = tuple(_leg(pick, job) for _ in range(pick.choice([1, 2, 2, 3])))
    is_aloof = chance(0.25) and not any(leg.data_parallel for leg in legs)
    return replace(job, legs=legs, wide=chance(0.4), aloof=is_aloof, level=chance(0.3), hooked=chance(0.3))


def _leg(pick, job):
    processes = pick.choice([1, 1, 2, 2, 3])
    modules = ["first", "body", "rare", "head", *(f"tables.t{index}" for index in range(len(job.tables)))]
    cards = {name: pick.randrange(2 if processes == 1 else 1) for name in modules if pick.random() < 0.5}
    cards = cards if pick.random() < 0.6 else {}
    offload = {name: pick.choice(["weights", "optimizer"]) for name in cards if pick.random() < 0.25}
    leg = Leg(
        steps=pick.randint(1, 5),
        start=pick.choice(["auto", "from_run", "signal", "extend"]),
        processes=processes,
        cards=tuple(cards.items()),
        offload=tuple(offload.items()),
        data_parallel=processes == 1 and "body" in cards and "body" not in offload and pick.random() < 0.4,
        micro_batches=1 if job.norm else pick.choice([1, 1, 2, 3]),
        recompute=pick.random() < 0.2,
        every=pick.choice([1, 1, 2]),
        then=pick.choice(["", "predict", "evaluate", "export"]),
    )
    can_overlap = len(set(cards.values())) == 2 and leg.micro_batches > 1 and not leg.data_parallel
    alike = [name for name in ("first", "body") if (name in cards) == ("body" in cards) and name not in offload]
    shard = tuple(name for name in alike if processes > 1 and pick.random() < 0.35)
    return replace(leg, shard=shard, pipeline=can_overlap and pick.random() < 0.7)


def simpler(job):
    """Jobs that each lack one thing that this one has."""
    for index, leg in reversed(list(enumerate(job.legs))):
        if len(job.legs) > 1:
            yield replace(job, legs=job.legs[:index] + job.legs[index + 1 :])
        for plainer in _with_one_default(leg):
            if _is_possible(plainer):
                yield replace(job, legs=(*job.legs[:index], plainer, *job.legs[index + 1 :]))
    yield from (each for each in _with_one_default(job) if each.tables == job.tables and each.legs == job.legs)


def _is_possible(leg):
    needs_cards = leg.offload or leg.data_parallel or leg.pipeline
    return (leg.cards or not needs_cards) and leg.processes > bool(leg.shard) and leg.micro_batches > leg.pipeline


def _with_one_default(settings):
    return [replace(settings, **{name: getattr(type(settings), name)}) for name in _chosen(settings)]


def _chosen(settings):
    return [each.name for each in dataclasses.fields(settings) if getattr(settings, each.name) != each.default]


def describe(settings):
    """The job as Python, without its defaults."""

    def shown(name):
        value = getattr(settings, name)
        return f"({''.join(f'{describe(leg)}, ' for leg in value)})" if name == "legs" else repr(value)

    return f"{type(settings).__name__}({', '.join(f'{name}={shown(name)}' for name in _chosen(settings))})"
