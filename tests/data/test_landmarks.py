"""Rows and groups that weights were trained on are known again in later runs, and never held out."""

import numpy as np
import pytest
import torch
from reading import text, write
from support import refusal

import trainkit


class Notes(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.weight, self.seen = torch.nn.Parameter(torch.ones(())), {True: set(), False: set()}

    def forward(self, id):
        self.seen[self.training] |= set(id.reshape(len(id), -1)[:, 0].tolist())
        return self.weight * 0


def table(ids, group=lambda id: f"p{id}"):
    path = text("id,g\n" + "".join(f"{id},{group(id)}\n" for id in ids), f"{abs(hash(tuple(ids)))}.csv")
    return f"data.train={path}", "data.fields={id:id}"


def seen(*words, **given):
    trainkit.run(*words, model=(model := Notes()), **given)
    return model.seen


def is_leak(*words, **given):
    return "been trained on" in refusal(*words, model=Notes(), **given)


BY = "{fraction:0.25,by:g}"


@pytest.mark.parametrize(
    ("first", "second"),
    [
        (f"data.val={BY}", f"data.val={BY} data.test={BY}"),
        ("", f"data.val={BY}"),
        ("", "data.val=0.25"),
        ("data.val=0.1", "data.val=0.3"),
        ("data.val={last:0.1}", "data.val={last:0.6}"),
    ],
)
def test_extending_with_another_split_is_refused(first, second):
    seen(*table(range(40)), *first.split(), "hydra.run.dir=run")
    assert is_leak(*table(range(60)), *second.split(), "checkpoint.extend=run")


def test_a_new_split_of_old_groups_is_refused_though_their_rows_are_new():
    seen(*table(range(40)), f"data.val={BY}", "hydra.run.dir=run")
    later = table(range(100, 140), lambda id: f"p{id - 100}")
    assert is_leak(*later, f"data.val={BY}", f"data.test={BY}", "checkpoint.extend=run")


@pytest.mark.parametrize("val", ["0.25", BY])
def test_new_data_may_have_any_split(val):
    seen(*table(range(40)), "hydra.run.dir=run")
    assert seen(*table(range(40, 80)), f"data.val={val}", "checkpoint.extend=run")[False]
    assert seen("from_run=run", "command=evaluate", *table(range(40, 80)), f"data.val={val}")[False]


@pytest.mark.parametrize("values", [2, 12, 3000])
def test_rows_that_repeat_by_chance_are_new(values):
    first, second = np.random.default_rng(0).integers(values, size=(2, 3000)).tolist()
    seen(*table(first), "data.val=0.25", "data.batch_size=3000", "hydra.run.dir=run")
    assert seen("from_run=run", *table(second), "checkpoint.extend=run")[False]


MOVES = {
    "new in front": lambda ids: [*range(-10, 0), *ids],
    "shuffled": lambda ids: np.random.default_rng(0).permutation(ids).tolist(),
    "older half gone": lambda ids: [id + len(ids) // 2 for id in ids],
}


@pytest.mark.parametrize("count", [60, 3000])
def test_a_random_share_of_rows_that_have_moved_is_refused(count):
    seen(*table(range(count)), "data.val=0.25", "data.batch_size=3000", "hydra.run.dir=run")
    for move in MOVES.values():
        for use in ("command=evaluate", "checkpoint.extend=run"):
            assert is_leak("from_run=run", *table(move(range(count))), use)


def test_rows_of_the_run_before_last_are_known():
    seen(*table(range(40)), "hydra.run.dir=first")
    seen(*table(range(40, 80)), "checkpoint.extend=first", "hydra.run.dir=second")
    assert is_leak(*table(range(40)), "data.val=0.25", "checkpoint.extend=second")


def test_a_new_file_in_front_of_large_samples_is_refused():
    for number in range(1, 13):
        write(f"scans/{number}.h5", id=np.full((80, 80), number))
    seen("data.train=scans", "data.layout=files", "data.val=0.3", "hydra.run.dir=run")
    write("scans/0.h5", id=np.zeros((80, 80), int))
    assert is_leak("from_run=run", "command=evaluate")


@pytest.mark.parametrize("val", ["0.25", BY])
def test_a_run_from_weights_keeps_their_split_of_the_same_data(val):
    first = seen(*table(range(40)), f"data.val={val}", "hydra.run.dir=first")
    words = *table(range(40)), f"data.val={val}", "checkpoint.weights=first", "seed=3"
    assert seen(*words, "hydra.run.dir=second") == first
    assert seen("from_run=second", "command=evaluate")[False] == first[False]


def test_a_run_from_weights_splits_other_data_by_its_own_seed():
    seen(*table(range(40)), f"data.val={BY}", "hydra.run.dir=first")
    words = *table(range(40, 80)), f"data.val={BY}", "seed=3"
    assert seen(*words, "checkpoint.weights=first") == seen(*words)


def test_a_datasets_split_is_kept_too():
    train = [{"id": id, "g": f"p{id}"} for id in range(40)]
    words = "task.inputs=[id]", f"data.val={BY}"
    first = seen(*words, "hydra.run.dir=run", train=train)
    assert seen(*words, "checkpoint.weights=run", "seed=3", train=train) == first
    assert is_leak(*words, "data.test=0.2", "checkpoint.extend=run", train=train)
