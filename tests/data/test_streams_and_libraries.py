"""MONAI's pipelines and Hugging Face's datasets, and streams in several processes, against a plain loop."""

import itertools
import multiprocessing
import os
import signal

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from support import DDP, cli, close, logged, refusal, weights
from torch import nn
from torch.utils.data import DataLoader, IterableDataset

import trainkit

SGD = "optimizer={_target_:torch.optim.SGD,lr:0.1}", "trainer.epochs=3", "hydra.run.dir=run", "checkpoint.load=auto"


class Line(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.zeros(4))

    def forward(self, x, y, **_):
        return F.mse_loss(torch.as_tensor(x).flatten(1) @ self.weight, y.float())


def plain(batches_of_epoch):
    model = Line()
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    for batch in itertools.chain.from_iterable(map(batches_of_epoch, range(3))):
        optimizer.zero_grad()
        model(**batch).backward()
        optimizer.step()
    return model.state_dict()


@pytest.fixture(params=[1, 2], ids=["one process", "two processes"])
def stopped_and_resumed(request):
    """Trains on new data objects, with a stop inside the second epoch, and gives the weights."""

    def train(make, stop, *words):
        def work():
            layout = *SGD, *words, *DDP * (processes > 1)
            trainkit.run(*layout, f"trainer.max_steps={stop}", model=Line(), train=make())
            return trainkit.run(*layout, model=Line(), train=make())

        processes = request.param
        return weights(request.getfixturevalue("two_ranks")(work) if request.param > 1 else work())

    return train


def columns(count=22):
    x = torch.randn(count, 4, generator=torch.Generator().manual_seed(0))
    return {"x": x.tolist(), "y": x.sum(1).tolist()}


def scans():
    from monai import data, transforms

    images = torch.randn(10, 1, 3, 3, generator=torch.Generator().manual_seed(0))
    pipeline = transforms.Compose(
        [
            transforms.RandFlipd("x", 0.5),
            transforms.RandGaussianNoised("x", 0.8),
            transforms.RandSpatialCropSamplesd("x", (2, 2), 2),
        ]
    )
    dataset = data.Dataset([{"x": image, "y": image.mean()} for image in images], pipeline)
    return data.DataLoader(dataset, 2, batch_size=3, shuffle=True, generator=torch.Generator().manual_seed(1))


@pytest.mark.slow
@pytest.mark.skipif(not hasattr(torch.jit, "interface"), reason="MONAI needs torch.jit.interface to be imported")
def test_a_monai_pipeline_with_workers(stopped_and_resumed):
    pytest.importorskip("monai")
    loader = scans()
    close(stopped_and_resumed(scans, 5), plain(lambda epoch: loader))


@pytest.mark.slow
@pytest.mark.parametrize(("workers", "buffer"), [(0, None), (2, None), (0, 6)])
def test_a_streaming_hugging_face_dataset(workers, buffer, stopped_and_resumed):
    pytest.importorskip("datasets")

    def stream():
        import datasets

        rows = datasets.Dataset.from_dict(columns()).to_iterable_dataset(3)
        return rows.shuffle(0, buffer_size=buffer) if buffer else rows

    def batches(epoch):
        (rows := stream().with_format("torch")).set_epoch(epoch)
        return DataLoader(rows, 4, num_workers=workers)

    close(stopped_and_resumed(stream, 8, "data.batch_size=4", f"data.workers={workers}"), plain(batches))


@pytest.mark.slow
def test_an_indexed_hugging_face_dataset_with_a_holdout():
    rows = pytest.importorskip("datasets").Dataset.from_dict(columns(20))
    words = "data.batch_size=4", "data.shuffle=false", "data.val={last:0.25}"
    expected = plain(lambda epoch: DataLoader(rows.select(range(15)).with_format("torch"), 4))
    close(weights(trainkit.run(*SGD, *words, model=Line(), train=rows)), expected)


def samples():
    return [{"x": torch.tensor(x), "y": torch.tensor(y)} for x, y in zip(*columns().values(), strict=True)]


SHARDS = range(5), range(5, 22)


class Stream(IterableDataset):
    def __iter__(self):
        return iter(samples())


class Shard(IterableDataset):
    place = 0

    def __iter__(self):
        own = [samples()[index] for index in SHARDS[dist.get_rank() if dist.is_initialized() else 0]]
        while self.place < len(own):
            self.place += 1
            yield own[self.place - 1]
        self.place = 0

    def state_dict(self):
        return {"place": self.place}

    def load_state_dict(self, state):
        self.place = state["place"]


@pytest.mark.parametrize("stop", [10, 14])
def test_shards_that_end_unevenly_are_trained_on_whole(stop, two_ranks):
    words = *SGD, *DDP, "data.sharded=true", "data.batch_size=4"
    two_ranks(lambda: trainkit.run(*words, f"trainer.max_steps={stop}", model=Line(), train=Shard()))
    run = two_ranks(lambda: trainkit.run(*words, model=Line(), train=Shard(), val=Stream()))
    keys = [[*SHARDS[0][first : first + 2], *SHARDS[1][first : first + 2]] for first in range(0, 17, 2)]
    (model := Line()).load_state_dict(plain(lambda epoch: DataLoader(samples(), batch_sampler=keys)))
    close(weights(run), model.state_dict())
    assert logged(run, "val/loss")[-1] == pytest.approx(model(**next(iter(DataLoader(samples(), 22)))).item(), abs=1e-6)


class EndsEarly(Stream):
    def __iter__(self):
        return iter(samples()[: 8 if dist.is_initialized() and dist.get_rank() else 12])


@pytest.mark.parametrize(
    ("make", "sharded", "expected"),
    [(Shard, False, "data.sharded=true"), (EndsEarly, False, "in batch 2"), (Stream, True, "the same samples")],
)
def test_a_stream_that_is_not_what_data_sharded_says_is_refused(make, sharded, expected, two_ranks):
    words = *SGD, *DDP, "data.batch_size=4", f"data.sharded={sharded}"
    assert expected in two_ranks(lambda: refusal(*words, model=Line(), train=make()))


def test_val_batches_bounds_an_endless_stream():
    class Endless(Stream):
        def __iter__(self):
            return itertools.cycle(samples())

    words = "data.batch_size=4", "trainer.val_batches=2"
    run = trainkit.run(*SGD, *words, model=(model := Line()), train=Stream(), val=Endless())
    assert run["metrics"]["val/loss"] == pytest.approx(model(**next(iter(DataLoader(samples(), 8)))).item(), abs=1e-6)


def test_a_stop_between_steps_loses_no_batch_of_a_stream():
    class Stops(trainkit.Callback):
        def on_step(self, run):
            if run.step == 1:
                run.stop()

    trainkit.run(*SGD, "data.batch_size=2", model=Line(), train=Shard(), callbacks=[Stops()])
    run = trainkit.run(*SGD, "data.batch_size=2", model=Line(), train=Shard())
    close(weights(run), plain(lambda epoch: DataLoader(Shard(), 2)))


def lasting_loader():
    return DataLoader(samples(), 4, True, num_workers=2, persistent_workers=True, generator=torch.Generator())


class Signals(trainkit.Callback):
    def on_step(self, run):
        if run.step == 8:
            for process in (*multiprocessing.active_children(), multiprocessing.current_process()):
                os.kill(process.pid, signal.SIGTERM)


@pytest.mark.slow
def test_a_signal_to_the_run_and_its_persistent_workers_saves_and_ends_all():
    words = *SGD, f"model={__name__}.Line", f"data.train={{_target_:{__name__}.lasting_loader}}"
    assert (
        "Step 8 is saved"
        in (done := cli(*words, f"callbacks.stop={__name__}.Signals", fails=True)).stdout + done.stderr
    )
    loader = lasting_loader()
    close(weights(trainkit.run(*words)), plain(lambda epoch: loader))
