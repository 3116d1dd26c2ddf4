"""Lookup, backward and update of a 4M x 128 table, beside FBGEMM and SparseAdam. Arguments choose rules."""

import contextlib
import functools
import itertools
import statistics
import sys
from collections.abc import Callable, Iterator

import numba
import numpy as np
import torch
from common import interleaved, ratios, report, seconds, with_tuned_malloc
from torch import Tensor, nn

from trainkit.base.world import World
from trainkit.config.schema import TablesConfig
from trainkit.recipes.recsys.zipf import zipf_ids
from trainkit.tables import intrinsics, setup, threads

ROWS = 4_000_000
WIDTH = 128
BATCH = 8192
LR = 0.01
TARGETS = {"rowwise_adagrad": 2, "adagrad": 2.5, "sgd": 1.4, "adam": 4}
Step = Callable[[Tensor, Tensor], None]


@contextlib.contextmanager
def ours(rule: str, rows: int = ROWS, dtype: str | None = None) -> Iterator[tuple[Step, Tensor]]:
    """A stock module, driven by the calls that the trainer makes."""
    bag = nn.EmbeddingBag(rows, WIDTH, mode="sum", _weight=torch.empty(rows, WIDTH))
    setup.narrow({"bag": bag}, TablesConfig(init_scale=0.01, dtype=dtype), is_real=True)
    setup.make_rows({"bag": bag}, 0.01, 0, World())
    with setup.attached({"bag": bag}, TablesConfig(optimizer=rule, lr=LR), World(), overlap=False) as tables:

        def step(ids: Tensor, grad: Tensor) -> None:
            output = bag(ids)
            tables.end_forward()
            tables.backward(output, grad)
            tables.end_backward()
            tables.step()

        yield step, bag.weight.data


def peer(rule: str, rows: int = ROWS) -> tuple[Step, Tensor]:
    if rule != "adam":
        from peers import FbgemmBag  # here, since other benchmarks use this one without FBGEMM

        table = FbgemmBag(rows, WIDTH, rule, LR)
        return lambda ids, grad: table(ids).backward(grad), table.table.split_embedding_weights()[0]
    bag = nn.EmbeddingBag(rows, WIDTH, mode="sum", sparse=True, _weight=torch.full((rows, WIDTH), 0.01))
    optimizer = torch.optim.SparseAdam(bag.parameters(), LR)

    def step(ids: Tensor, grad: Tensor) -> None:
        optimizer.zero_grad()
        bag(ids).backward(grad)
        optimizer.step()

    return step, bag.weight.data


@numba.cfunc("void(int64)")
def rewrite(job: int) -> None:
    """The floor: read and write each distinct row once, already sorted, with prefetch and on the same threads."""
    words = intrinsics.ints(job)
    tasks = words[1]
    weight = words[3]
    ids = intrinsics.ints(words[4])
    count = words[5]
    while True:
        task = intrinsics.take_ticket(job)
        if task >= tasks:
            return
        for i in range(count * task // tasks, count * (task + 1) // tasks):
            for offset in range(0, WIDTH * 4, 64):
                intrinsics.prefetch(weight + ids[min(i + 24, count - 1)] * WIDTH * 4 + offset)
            row = intrinsics.floats(weight + ids[i] * WIDTH * 4)
            for d in range(WIDTH):
                row[d] *= np.float32(0.999)


def check_results(rule: str) -> None:
    theirs, their_rows = peer(rule, 1000)
    with ours(rule, 1000) as (step, rows):
        their_rows.copy_(rows)
        for _ in range(3):
            ids, grad = torch.randint(1000, (256, 5)), torch.randn(256, WIDTH)
            step(ids, grad)
            theirs(ids, grad)
        report(f"tables/{rule}/largest difference from the peer", float((rows - their_rows).abs().max()))
        torch.testing.assert_close(rows, their_rows, rtol=0, atol=1e-4)


def compare(rule: str) -> None:
    generator, grad = np.random.default_rng(0), torch.randn(BATCH, WIDTH)
    theirs, _ = peer(rule)
    with ours(rule) as (step, rows):
        step(torch.arange(0, ROWS, ROWS // BATCH)[:BATCH, None], grad)  # touches every page of the state

        def timed(work: Step, draw: Callable[[], Tensor], count: int) -> float:
            batches = [draw() for _ in range(count)]  # new ids each time, or the rows would be in the cache
            return seconds(lambda: [work(ids, grad) for ids in batches]) / count

        def floor(ids: Tensor, _: Tensor) -> None:
            threads.run(rewrite, torch.get_num_threads(), (rows.data_ptr(), ids.data_ptr(), len(ids)))

        for count, bag, kind in itertools.product((1, 2), (1, 20), ("uniform", "Zipf")):
            torch.set_num_threads(count)

            def draw(bag: int = bag, kind: str = kind) -> Tensor:
                ids = (
                    zipf_ids(generator, ROWS, BATCH * bag)
                    if kind == "Zipf"
                    else generator.integers(ROWS, size=BATCH * bag)
                )
                return torch.from_numpy(ids).view(BATCH, bag)

            steps = 30 if bag == 1 else 1 if rule == "adam" else 4
            sides = {
                name: functools.partial(timed, work, draw, steps) for name, work in (("ours", step), ("peer", theirs))
            }
            if rule == "rowwise_adagrad":
                sides["floor"] = functools.partial(timed, floor, lambda draw=draw: draw().unique(), steps)
            times = interleaved(sides, 7)
            case = f"bags of {bag}, {kind}, {count} threads"
            detail = ", ".join(f"{name} {statistics.median(each) * 1e3:.2f} ms" for name, each in times.items())
            report(f"tables/{rule}/{case}", ratios(times["peer"], times["ours"]), f">= {TARGETS[rule]}", detail)
            if "floor" in times:
                report(f"tables/floor/{case}", ratios(times["ours"], times["floor"]), "<= 3")


if __name__ == "__main__":
    with_tuned_malloc()
    for name in sys.argv[1:] or TARGETS:
        check_results(name)
        compare(name)
