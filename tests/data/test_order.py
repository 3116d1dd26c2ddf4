"""The order of data beyond the buffer, in each of its versions."""

import hashlib

import numpy as np
import pytest
from reading import concatenated, splits, write

from trainkit.data.sampling import order


def epoch(version, rows, chunk_rows=1, buffer_rows=20_000, seed=0):
    plan = order.by_blocks(np.array([0, rows]), chunk_rows, buffer_rows, None, seed, version)
    return np.concatenate(list(plan.loads(order.Cursor(256))))


@pytest.mark.parametrize("rows", [1, 23, 385, 20_001, 49_999])
@pytest.mark.parametrize("chunk_rows", [1, 64])
def test_an_epoch_has_each_sample_once(rows, chunk_rows):
    assert np.array_equal(np.sort(epoch(2, rows, chunk_rows)), np.arange(rows))


@pytest.mark.parametrize("chunk_rows", [1, 64])
@pytest.mark.parametrize("labels", [lambda rows: rows // 7680, lambda rows: rows % 10], ids=["sorted", "in turns"])
def test_batches_mix_labels_as_well_as_under_the_first_version(chunk_rows, labels):
    def imbalance(version):
        """The variance of a label's count in a batch, over that of a full shuffle."""
        batches = np.concatenate([labels(epoch(version, 76_800, chunk_rows, seed=seed)) for seed in range(20)])
        return (batches.reshape(-1, 256, 1) == np.arange(10)).sum(1).var() / (256 * 0.1 * 0.9)

    assert imbalance(2) < 1.1 * imbalance(1)


def test_a_stored_run_keeps_the_order_of_the_first_release():
    source = splits(write(x=np.arange(20_001)), shuffle=True, shuffle_buffer=100_000).get("train")
    new = concatenated(source.batches(1, 0, 0, 1))["x"]
    source.load_state_dict({"order": 1})
    old = concatenated(source.batches(1, 0, 0, 1))["x"]
    assert hashlib.sha256(old.numpy().tobytes()).hexdigest()[:16] == "df72d31f0e054060"
    assert not new.equal(old)
