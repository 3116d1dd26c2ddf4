"""What every kind of source does."""

import os
import threading

import filelock
import h5py
import numpy as np
import pytest
import torch
from reading import read, splits, text, write
from support import wait_for
from torch.utils.data import DataLoader, IterableDataset, Subset, TensorDataset

from trainkit import TrainkitError
from trainkit.config.data_schema import DataConfig
from trainkit.data.splits import Splits

DATASET = TensorDataset(torch.arange(3))


class Stream(IterableDataset):
    def __iter__(self):
        return iter(DATASET)


KINDS = {
    "files": lambda: text("x\n0\n1\n2\n"),
    "dataset": lambda: DATASET,
    "stream": Stream,
    "loader": lambda: DataLoader(Subset(DATASET, range(3)), 8),
    "sampler": lambda: DataLoader(DATASET, batch_sampler=[[2, 0, 1]]),
}


@pytest.fixture(params=KINDS)
def source(request):
    return Splits(DataConfig(), 0, given={"train": KINDS[request.param]()}).get("train")


def test_more_micro_batches_than_rows_give_one_for_each(source):
    (batch,) = source.batches(0, 0, 0, 1, parts=10**15)
    assert [part.rows for part in batch] == [1, 1, 1]


def test_the_state_records_the_version_of_the_order(source):
    source.load_state_dict({"order": 1})
    assert source.state_dict()["order"] == 1


def test_an_unknown_order_is_refused(source):
    with pytest.raises(TrainkitError, match="version 99 of the order"):
        source.load_state_dict({"order": 99})


def test_other_contents_change_only_the_checksum():
    before, after = (splits(text(f"x\n{value}\n")).get("train").resume_conditions() for value in (1, 2))
    assert [key for key in before if before[key] != after[key]] == ["the contents of data.train (by checksum)"]


@pytest.mark.parametrize("options", [{}, {"layout": "files"}, {"window": {"length": 2}}, {"patch": {"size": [2]}}])
def test_its_files_include_those_behind_links(options):
    with h5py.File("front.h5", "w") as file:
        file["x"] = h5py.ExternalLink(write("behind.h5", x=np.ones((4, 4))), "x")
    found = splits("front.h5", **options).get("train").files()
    assert set(map(os.path.basename, found)) == {"front.h5", "behind.h5"}


def test_a_run_that_waits_for_the_cache_says_so(caplog, monkeypatch):
    monkeypatch.setattr("trainkit.data.readers.tabular.parse_cache._SILENT_WAIT", 0.01)
    caplog.set_level("INFO", "trainkit")
    read(text("x\n1\n"), cache="cache")
    (entry,) = (name for name in os.listdir("cache") if name.endswith(".parsed"))
    waiting = threading.Thread(target=read, args=["table.csv"], kwargs={"cache": "cache"})
    with filelock.FileLock(f"cache/{entry.removesuffix('.parsed')}.lock"):
        waiting.start()
        wait_for(lambda: "Waiting for another process to parse table.csv" in caplog.text, 20)
        assert "already parsed" not in caplog.text
    waiting.join()
    assert "already parsed" in caplog.text
