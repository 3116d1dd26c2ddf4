"""What modules and callbacks keep for themselves, across processes, signals and resumes, against Lightning."""

import os
import signal
from collections import Counter, defaultdict

import lightning as L
import lit
import numpy as np
import pytest
import torch
import torch.nn.functional as F
import torchmetrics
from lightning.pytorch.callbacks import EarlyStopping
from lit import Clicks, by_lightning, loaders
from models import seeded
from support import DDP, close, logged, refusal, weights
from torch import nn
from torch.optim import lr_scheduler
from torch.utils.data import DataLoader

import trainkit

WORDS = "trainer.epochs=3", "trainer.log_every=1", "hydra.run.dir=run", "checkpoint.load=auto"


def fit(make, *words, **given):
    return trainkit.run(*WORDS, *words, model=seeded(make), **loaders() | given)


class Collects(Clicks):
    def __init__(self):
        super().__init__()
        self.logits, self.labels, self.rows, self.seen = [], [], 0, torchmetrics.SumMetric()

    def validation_step(self, batch, batch_idx):
        self.logits.append(self(*batch[:2]))
        self.labels.append(batch[2])
        self.rows += len(batch[2])
        self.seen(len(batch[2]))
        self.log_dict({"seen": self.seen, "place_sum": float(batch_idx)}, reduce_fx="sum")

    def on_validation_epoch_end(self):
        logits, labels = torch.cat(self.logits), torch.cat(self.labels)
        self.log_dict({"val_loss": F.cross_entropy(logits, labels), "middle": logits[:, 0].median()})
        self.log("rows", float(self.rows), reduce_fx="sum", sync_dist=True)
        self.log("order", (logits[:, 0] * torch.arange(len(logits))).mean())
        self.logits, self.labels, self.rows = [], [], 0


@pytest.mark.parametrize(("processes", "more"), [(2, ()), (3, ()), (2, ("parallel.shard=[body,head]",))])
def test_what_validation_steps_collect_is_that_of_one_process(processes, more, ranks):
    run = ranks[processes](lambda: fit(Collects, *DDP, f"parallel.processes={processes}", *more))
    expected = by_lightning(Collects, loaders())[1]
    for name in ("val_loss", "middle", "rows", "order", "seen", "place_sum"):
        assert logged(run, name) == pytest.approx(expected[name], abs=1e-5), name


def test_steps_that_collect_nothing_still_share_the_work(two_ranks):
    class Writes(lit.Hooked):
        def validation_step(self, batch, batch_idx):
            super().validation_step(batch, batch_idx)
            with open(f"batches-{self.global_rank}", "a") as file:
                file.write(str(batch_idx))

    two_ranks(lambda: fit(Writes, *DDP, "trainer.epochs=1", val=DataLoader(lit.samples(13, 1), 2)))
    with open("batches-1") as file:
        assert file.read() == "135"


def summed(count):
    torch.distributed.all_reduce(count := torch.tensor(float(count)))
    return count


class Reduces(Collects):
    def on_validation_epoch_end(self):
        self.log("rows", summed(self.rows))
        self.rows = 0


class NamesFiles(Collects):
    def on_validation_epoch_end(self):
        torch.save(self.rows, f"rows-{self.global_rank}")
        self.trainer.strategy.barrier()
        self.log("rows", float(torch.load("rows-0") + torch.load("rows-1")))
        self.rows = 0


class CollectsLate(Clicks):
    def on_validation_start(self):
        self.late, self.sums = [], {"rows": torchmetrics.SumMetric()}

    def validation_step(self, batch, batch_idx):
        self.sums["rows"].update(len(batch[2]))
        self.late += [batch_idx] * (batch_idx > 2)

    def on_validation_epoch_end(self):
        assert sorted(self.late) == [3, 4, 5, 6]
        self.log("rows", self.sums["rows"].compute())


@pytest.mark.parametrize("make", [Reduces, NamesFiles, CollectsLate])
def test_each_validation_row_counts_once(make, two_ranks):
    assert logged(two_ranks(lambda: fit(make, *DDP, val=DataLoader(lit.samples(13, 1), 2))), "rows") == [13] * 3


@pytest.mark.skipif(not hasattr(torch.jit, "interface"), reason="MONAI needs torch.jit.interface to be imported")
def test_a_metric_of_monais_gathers_each_row_once(two_ranks):
    metrics = pytest.importorskip("monai.metrics")

    class Gathers(Collects):
        def __init__(self):
            super().__init__()
            self.errors = metrics.MSEMetric(reduction="sum")

        def validation_step(self, batch, batch_idx):
            self.errors(torch.ones(len(batch[2]), 1), torch.zeros(len(batch[2]), 1))

        def on_validation_epoch_end(self):
            self.log("rows", self.errors.aggregate().item())
            self.errors.reset()

    assert logged(two_ranks(lambda: fit(Gathers, *DDP)), "rows") == [13] * 3


class Anneals(Clicks):
    """Each start hook would do harm if it took effect twice."""

    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(self.body, nn.LayerNorm(8), nn.Dropout(1.0))
        self.register_buffer("gain", torch.tensor(1.0))
        self.beta, self.losses, self.clock = 1.0, [], Clock()

    def on_train_start(self):
        nn.init.zeros_(self.head.bias)
        self.made_at_start = 1

    def on_train_epoch_start(self):
        self.beta, self.gain = self.beta * 0.9, self.gain * 0.8
        self.clock.ticks += 1
        self.trainer.optimizers[0].state.clear()
        self.trainer.optimizers[0].param_groups[0]["lr"] *= 0.7
        if self.current_epoch == 0:
            self.body[2].eval()

    def training_step(self, batch, batch_idx):
        loss = super().training_step(batch, batch_idx) * self.beta * self.gain / self.clock.ticks
        self.losses.append(loss.detach())
        return loss

    def on_train_epoch_end(self):
        self.head.bias.data[0] += torch.stack(self.losses).mean()
        self.losses.clear()

    def on_save_checkpoint(self, checkpoint):
        checkpoint["own"] = self.clock.ticks, self.beta, self.made_at_start

    def on_load_checkpoint(self, checkpoint):
        self.clock.ticks, self.beta, _ = checkpoint["own"]

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), torch.tensor(0.05), eps=0.1)


class Clock:
    ticks = 0


class Accumulates(Clicks):
    def __init__(self):
        super().__init__()
        self.automatic_optimization = False

    def on_train_epoch_start(self):
        self.lr_schedulers().step()
        self.optimizers().zero_grad()

    def training_step(self, batch, batch_idx):
        self.manual_backward(super().training_step(batch, batch_idx) * (1 + self.global_step))
        optimizer = self.optimizers(use_pl_optimizer=batch_idx == 1)
        if batch_idx % 2:
            optimizer.step()
            optimizer.zero_grad()

    def configure_optimizers(self):
        optimizer = torch.optim.SGD(self.parameters(), 0.1)
        stages = [lr_scheduler.LinearLR(optimizer, 0.1, total_iters=2), lr_scheduler.ExponentialLR(optimizer, 0.5)]
        return [optimizer], [lr_scheduler.SequentialLR(optimizer, stages, [1])]


class SetsUpOnce(Clicks):
    """A new process must set up again what the flag stands for, and keep to the teacher's own tensors."""

    def __init__(self):
        super().__init__()
        self.teacher, self.is_set_up = nn.Linear(8, 2).requires_grad_(False), False
        self.classes, self.pairs, self.total = Counter(), defaultdict(list), np.float32(0)

    def on_train_batch_start(self, batch, batch_idx):
        if not self.is_set_up:
            self.head.weight.register_hook(lambda grad: grad * 0)
            self.followers, self.is_set_up = [each.detach() for each in self.teacher.parameters()], True

    def on_train_batch_end(self, outputs, batch, batch_idx):
        for follower, weight in zip(self.followers, self.head.parameters(), strict=True):
            follower.lerp_(weight.detach(), 0.3)
        self.classes.update([batch_idx % 3, "all"])
        self.pairs[batch_idx % 2].append((batch[2].to(torch.uint8), np.ones(batch_idx)))
        self.total += np.float32(batch_idx)

    def on_train_epoch_end(self):
        rows = sum(len(labels) + len(ones) for labels, ones in self.pairs[1] + self.pairs[7])
        self.teacher.bias.data += (self.classes[1] + self.classes[9] + rows + self.total.item()) / 100


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("make", [Anneals, Accumulates, SetsUpOnce])
@pytest.mark.parametrize(("stop", "layout"), [(5, ()), (8, ()), (7, ("simulate.devices=1", "placement=sim:0"))])
def test_a_resume_has_all_that_the_module_kept(make, stop, layout):
    fit(make, f"trainer.max_steps={stop}", *layout)
    close(weights(fit(make, *layout)), by_lightning(make, loaders())[0])


def test_a_sharded_resume_does_not_start_the_weights_afresh(two_ranks):
    class Starts(Clicks):
        def on_train_start(self):
            nn.init.zeros_(self.head.bias)

    for steps in (6, 12):
        run = two_ranks(lambda: fit(Starts, *DDP, "parallel.shard=[head]", f"trainer.max_steps={steps}"))  # noqa: B023
    close(weights(run), by_lightning(Starts, loaders())[0])


class Signalled(Collects):
    def validation_step(self, batch, batch_idx):
        super().validation_step(batch, batch_idx)
        if (self.current_epoch, batch_idx) == (1, 0) and os.path.exists("signal"):
            os.remove("signal")
            os.kill(os.getpid(), signal.SIGTERM)


class Swaps(Signalled):
    def on_validation_start(self):
        self.head.weight.data.neg_()

    on_validation_end = on_validation_start


@pytest.mark.parametrize("make", [Signalled, Swaps])
@pytest.mark.parametrize("every", ["null", 6])
def test_a_signal_in_a_validation_leaves_no_trace(make, every):
    options = {} if every == "null" else {"val_check_interval": every, "check_val_every_n_epoch": None}
    expected = by_lightning(make, loaders(), **options)
    open("signal", "w").close()
    with pytest.raises(KeyboardInterrupt):
        fit(make, f"trainer.val_every={every}")
    run = fit(make, f"trainer.val_every={every}")
    close(weights(run), expected[0])
    for name in ("val_loss", "rows", "seen"):
        assert logged(run, name) == pytest.approx(expected[1][name], abs=1e-5), name


@pytest.mark.parametrize("every", [None, 2])
def test_a_plateau_of_steps_follows_the_validation_of_its_step(every):
    class Plateau(Clicks):
        def configure_optimizers(self):
            optimizer = torch.optim.SGD(self.parameters(), 0.5)
            plateau = lr_scheduler.ReduceLROnPlateau(optimizer, factor=0.5, patience=0, threshold=0.5)
            config = {"scheduler": plateau, "monitor": "val_loss", "interval": "step", "frequency": every or 4}
            return [optimizer], [config]

    run = fit(Plateau, f"trainer.val_every={every or 'null'}")
    close(weights(run), by_lightning(Plateau, loaders(), val_check_interval=every)[0])
    assert len(set(logged(run, "train/lr"))) > 1


def test_a_run_that_has_stopped_early_goes_on_only_with_more_patience():
    def steps(patience):
        return fit(Clicks, "trainer.epochs=9", callbacks=[EarlyStopping("val_loss", 10.0, patience)])["steps"]

    assert [steps(2), steps(2), steps(4)] == [12, 12, 20]


def test_a_constant_batch_size_counts_once_for_a_split_batch():
    class Sized(Clicks):
        def training_step(self, batch, batch_idx):
            self.log("share", batch[2].sum().item() / len(batch[2]), on_step=False, on_epoch=True, batch_size=8)
            return super().training_step(batch, batch_idx)

    run = fit(Sized, "trainer.micro_batches=3")
    assert logged(run, "share") == pytest.approx(by_lightning(Sized, loaders())[1]["share"])


def test_a_process_without_rows_adds_none_to_a_hooks_metric(two_ranks):
    class Counts(Collects):
        def on_train_batch_end(self, outputs, batch, batch_idx):
            self.train_accuracy(self(*batch[:2]), batch[2])

    run = two_ranks(lambda: fit(Counts, *DDP))
    assert logged(run, "train_accuracy") == pytest.approx(by_lightning(Counts, loaders())[1]["train_accuracy"])


class Mixes(Clicks):
    def on_train_batch_start(self, batch, batch_idx):
        batch[1].lerp_(batch[1].flip(0), 0.3)


class FollowsItsShare(Accumulates):
    def training_step(self, batch, batch_idx):
        super().training_step(batch, batch_idx)
        self.optimizers().param_groups[0]["lr"] = batch[1].abs().mean().item()


class MonitorsAList(Clicks):
    def on_train_start(self):
        self.losses = []

    def training_step(self, batch, batch_idx):
        self.losses.append((loss := super().training_step(batch, batch_idx)).detach())
        return loss

    def on_train_epoch_end(self):
        self.log("mean_loss", torch.stack(self.losses).mean())

    def configure_callbacks(self):
        return EarlyStopping("mean_loss")


@pytest.mark.parametrize(
    ("make", "expected"),
    [
        (Mixes, "on_train_batch_start changes the batch"),
        (FollowsItsShare, "the processes differ in train/lr"),
        (MonitorsAList, "what it keeps in losses is not the whole batch's"),
    ],
)
def test_what_would_follow_one_processs_share_is_refused(make, expected, two_ranks):
    with pytest.raises(trainkit.TrainkitError, match=expected):
        two_ranks(lambda: fit(make, *DDP))


def test_a_stream_cannot_tell_its_last_batch():
    class Stream(torch.utils.data.IterableDataset):
        def __iter__(self):
            return iter(lit.samples(20))

    class Asks(L.Callback):
        def on_train_batch_end(self, trainer, *_):
            assert not trainer.is_last_batch

    given = {"model": Clicks(), "train": DataLoader(Stream(), 8), "callbacks": [Asks()]}
    assert "has no length" in refusal(**given) and "has no length" in refusal("trainer.max_steps=5", **given)
    assert trainkit.run("trainer.max_steps=2", **given)["steps"] == 2
