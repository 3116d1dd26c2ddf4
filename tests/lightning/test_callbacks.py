"""Lightning's callbacks, loggers and hooks, against Lightning's own Trainer."""

import copy
import csv
import functools
import warnings
from pathlib import Path

import lightning as L
import lit
import pytest
import torch
import torch.nn.functional as F
import torchmetrics
from lightning.pytorch import callbacks
from lightning.pytorch.core import hooks
from lightning.pytorch.loggers import CSVLogger
from lit import Clicks, loaders
from support import DDP, close, logged, on_cpu, refusal, warnings_of, weights
from torch import nn
from torch.utils.data import DataLoader, default_collate

import trainkit

pytestmark = pytest.mark.filterwarnings("ignore")
WORDS = "trainer.epochs=4", "trainer.log_every=2"


def seeded(make):
    torch.manual_seed(0)
    return make()


def fitted(make, own=(), data=loaders, **options):
    """The module after Lightning's Trainer."""
    quiet = {"enable_progress_bar": False, "enable_model_summary": False, "num_sanity_val_steps": 0}
    options = {"logger": False, "enable_checkpointing": False, "max_epochs": 4, "log_every_n_steps": 2} | options
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        L.Trainer(accelerator="cpu", callbacks=list(own), **quiet, **options).fit(
            model := seeded(make), *data().values()
        )
    return model


def trained(make, *words, data=loaders, **given):
    trainkit.run(*WORDS, *words, model=(model := seeded(make)), **data(), **given)
    return model


class Tuned(Clicks):
    backbone = property(lambda self: self.body)

    def configure_optimizers(self):
        optimizer = torch.optim.Adam([each for each in self.parameters() if each.requires_grad], 0.05)
        return [optimizer], [torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.8)]


class Shrinking(L.Callback):
    """It changes weights by a state of its own, and logs."""

    epochs = 0

    def on_train_epoch_start(self, trainer, pl_module):
        self.epochs += 1
        pl_module.head.weight.data *= 1 - 0.1 / self.epochs

    def on_validation_epoch_end(self, trainer, pl_module):
        self.log("head_norm", pl_module.head.weight.norm())

    def state_dict(self):
        return {"epochs": self.epochs}

    def load_state_dict(self, state_dict):
        self.epochs = state_dict["epochs"]


def tuning():
    return [callbacks.BackboneFinetuning(1), callbacks.LearningRateMonitor("epoch"), Shrinking()]


def rows_in(folder):
    files = sorted(Path(folder).glob("*/version_*/metrics.csv"))
    rows = (row for path in files for row in csv.DictReader(path.read_text().splitlines()))
    return [{name: float(value) for name, value in row.items() if value} for row in rows]


@functools.cache
def tuned_by_lightning():
    return fitted(Tuned, tuning(), logger=CSVLogger("theirs")).state_dict(), rows_in("theirs")


def tune(*words):
    return trainkit.run(*WORDS, *words, model=seeded(Tuned), callbacks=[*tuning(), CSVLogger("ours")], **loaders())


@pytest.mark.parametrize("processes", [1, 2])
@pytest.mark.parametrize("stop", [None, 6, 10])
def test_finetuning_with_a_monitor_and_a_logger_is_lightnings(processes, stop, request):
    def run():
        words = "hydra.run.dir=run", "checkpoint.load=auto", *DDP * (processes > 1)
        if stop:
            tune(*words, f"trainer.max_steps={stop}")
        return tune(*words)

    expected, rows = tuned_by_lightning()
    close(weights(request.getfixturevalue("two_ranks")(run) if processes > 1 else run()), expected)
    found = rows_in("ours")
    if stop:  # the stopped run also validated, and ended its epoch
        del found[(closing := [row["step"] for row in found].index(stop - 1) + 1) : closing + 2]
    assert found == [pytest.approx(row, abs=1e-5) for row in rows]


def recording(calls):
    """A module and a callback that note each hook, with what it sees."""

    def note(owner, name, model, arguments):
        state, numbers = model.trainer.state, [each for each in arguments if isinstance(each, int)][:1]
        calls.append(
            (owner, name, model.current_epoch, model.global_step, model.training, state.fn, state.stage, numbers)
        )

    def of_module(name):
        def hook(self, *arguments, **named):
            note("module", name, self, arguments if "batch_" in name and "transfer" not in name else ())
            return getattr(Clicks, name)(self, *(arguments or named.values()))

        return hook

    def of_callback(name):
        return lambda self, trainer, model, *arguments, **_: note("callback", name, model, arguments)

    def is_hook(name):
        return name.startswith(("on_", "setup")) and "checkpoint" not in name and name != "on_fit_end"

    names = [*filter(is_hook, {**vars(hooks.ModelHooks), **vars(hooks.DataHooks)}), "optimizer_zero_grad"]
    callback = type("Recorder", (L.Callback,), {name: of_callback(name) for name in filter(is_hook, vars(L.Callback))})
    return type("Recorded", (Clicks,), {name: of_module(name) for name in names}), [callback()]


@pytest.mark.parametrize("processes", [1, 2])
def test_hooks_come_in_lightnings_order(processes, request):
    def data():  # each process sees the hooks of the batches that it validates
        return loaders() | {"val": DataLoader(lit.samples(6), 6 if processes > 1 else 3)}

    def run():
        make, own = recording(calls := [])
        trained(make, "trainer.epochs=2", *DDP * (processes > 1), data=data, callbacks=own)
        return calls

    fitted(*recording(expected := []), data=data, max_epochs=2)
    assert (request.getfixturevalue("two_ranks")(run) if processes > 1 else run()) == expected


def test_early_stopping_from_the_config_stops_where_lightning_does():
    stopping = "{_target_:lightning.pytorch.callbacks.EarlyStopping,monitor:val_loss,patience:1,min_delta:9}"
    expected = fitted(Clicks, [callbacks.EarlyStopping("val_loss", 9, 1)])
    assert expected.current_epoch == 2
    close(on_cpu(trained(Clicks, f"callbacks.stop={stopping}")), on_cpu(expected))


def test_the_templates_callbacks_run_in_two_processes(two_ranks):
    def own(folder):
        checkpoint = callbacks.ModelCheckpoint(folder, "{epoch}", "largest", save_last=True, mode="max")
        return [checkpoint, callbacks.EarlyStopping("val_loss", patience=100), callbacks.RichModelSummary(-1)]

    fitted(Clicks, own("theirs")[:2], enable_checkpointing=True)
    given = [*own("ours"), callbacks.RichProgressBar()]
    run = two_ranks(lambda: trainkit.run(*WORDS, *DDP, model=seeded(Clicks), callbacks=given, **loaders()))
    names = sorted(path.name for path in Path("theirs").iterdir())
    assert sorted(path.name for path in Path("ours").iterdir()) == names
    close(*(Clicks.load_from_checkpoint(f"{folder}/{names[0]}").state_dict() for folder in ("ours", "theirs")))
    assert (run["best"]["metric"], run["best"]["value"]) == ("largest", max(logged(run, "largest")))


class Mixing(Clicks):
    example_input_array = torch.zeros(2, dtype=torch.long), torch.zeros(2, 4)

    def configure_callbacks(self):
        mixing = callbacks.LambdaCallback(on_train_batch_start=lambda _, model, batch, index: batch[1].mul_(index))
        return [mixing, callbacks.ModelSummary()]

    def transfer_batch_to_device(self, batch, device, dataloader_idx):
        return [each.to(device) + each.is_floating_point() for each in batch]

    def on_train_batch_end(self, outputs, batch, batch_idx):
        assert batch[1].device == self.device
        self.head.bias.data += batch[1].mean()

    def on_validation_model_train(self):
        self.train()
        self.body.eval()

    def forward(self, ids, x):
        return super().forward(ids, x) * (1 + self.body.training)


@pytest.mark.parametrize("words", [(), ("trainer.micro_batches=3", "placement=sim:0", "simulate.devices=1")])
def test_what_hooks_do_to_batches_and_modes_reaches_the_step(words):
    close(on_cpu(trained(Mixing, *words)), on_cpu(fitted(Mixing)))


class Zeroing(Clicks):
    def optimizer_zero_grad(self, epoch, batch_idx, optimizer):
        optimizer.zero_grad(set_to_none=False)

    def forward(self, ids, x):  # the embedding has no gradient of its own in odd steps, and AdamW moves it all the same
        return super().forward(ids, x) if self.global_step % 2 == 0 else self.head(torch.cat([x, x], 1))


class Manual(Clicks):
    automatic_optimization = False

    def backward(self, loss):
        (loss + self.head.bias.sum()).backward()

    def training_step(self, batch):
        for _ in range(2):
            self.optimizers().zero_grad()
            self.manual_backward(F.cross_entropy(self(*batch[:2]), batch[2]))
            self.optimizers().step()


def test_an_own_way_to_clear_gradients_is_kept():
    close(on_cpu(trained(Zeroing)), on_cpu(fitted(Zeroing)))


def test_manual_optimization_in_bf16_sees_its_updates_and_its_own_backward():
    def data():
        return {"train": loaders()["train"]}

    expected = fitted(Manual, data=data, precision="bf16-mixed")
    close(on_cpu(trained(Manual, "trainer.precision=bf16", data=data)), on_cpu(expected))


class Normalised(Clicks):
    """Its loss leaves some rows out, and the last batch leaves one process without any."""

    automatic_optimization = False

    def __init__(self):
        super().__init__()
        self.norm = nn.BatchNorm1d(2)

    def training_step(self, batch):
        ids, x, y = batch
        self.optimizers().zero_grad()
        scores = self(ids, self.norm(x.view(-1, 2, 2)).flatten(1))
        self.manual_backward(F.cross_entropy(scores, y.masked_fill(ids < 5, -100)))
        self.optimizers().step()


def test_manual_optimization_in_two_processes_has_the_whole_batchs_loss_and_statistics(two_ranks):
    run = two_ranks(lambda: trainkit.run(*WORDS, *DDP, model=seeded(Normalised), train=loaders()["train"]))
    close(weights(run), on_cpu(fitted(Normalised, data=lambda: {"train": loaders()["train"]})))


def test_a_batch_of_none_is_skipped_and_still_counts_for_the_schedule():
    def data():
        return {
            "train": DataLoader(lit.samples(25), 8, collate_fn=lambda rows: default_collate(rows) if rows[1:] else None)
        }

    close(on_cpu(trained(Clicks, data=data)), on_cpu(fitted(Clicks, data=data)))


class Rooted(Clicks):
    def on_validation_start(self):
        self.losses = []

    def validation_step(self, batch, batch_idx):
        self.losses.append(F.cross_entropy(self(*batch[:2]), batch[2]))
        self.log("val_root", self.losses[-1].sqrt() + batch_idx)

    def on_validation_epoch_end(self):
        torch.stack(self.losses)


@pytest.mark.parametrize("batches", [1, 3])
def test_a_logged_score_is_that_of_whole_batches(batches, two_ranks):
    words = *WORDS, *DDP, "trainer.micro_batches=2", f"trainer.val_batches={batches}"
    run = two_ranks(lambda: trainkit.run(*words, model=seeded(Rooted), **loaders()))
    fitted(Rooted, logger=(kept := lit.Kept()), limit_val_batches=batches)
    assert logged(run, "val_root") == pytest.approx(kept.values["val_root"], abs=1e-5)


def test_a_validation_stream_that_shards_itself_is_refused(two_ranks):
    class Shard(torch.utils.data.IterableDataset):
        def __iter__(self):
            return iter(lit.samples(8, torch.distributed.get_rank() if torch.distributed.is_initialized() else 0))

    assert "data.sharded" in two_ranks(lambda: refusal(*DDP, model=Clicks(), train=loaders()["train"], val=Shard()))


class Scoring(Clicks):
    def __init__(self):
        super().__init__()
        self.error = torchmetrics.MeanAbsoluteError()

    def validation_step(self, batch):
        self.log("val/off", self.error(self(*batch[:2])[:, 0], batch[2]))
        self.accuracy.update(self(*batch[:2]), batch[2])
        self.log_dict({"val/hits": self.accuracy, "gloss": 1.0, "valLoss": 1.0})

    def on_validation_epoch_end(self):
        self.log("val/right", self.accuracy.compute())


@pytest.mark.parametrize(
    ("name", "mode"), [("val/hits", "max"), ("val/right", "max"), ("val/off", "min"), ("valLoss", "min")]
)
def test_the_direction_comes_from_the_metric_or_the_loss(name, mode):
    assert trainkit.run(f"trainer.monitor={name}", model=Scoring(), **loaders())["best"]["mode"] == mode


def test_a_resumed_run_keeps_its_direction():
    trainkit.run("trainer.monitor=gloss", "trainer.monitor_mode=max", "hydra.run.dir=run", model=Scoring(), **loaders())
    run = trainkit.run("trainer.monitor=gloss", "trainer.epochs=2", "checkpoint.load=run", model=Scoring(), **loaders())
    assert run["best"]["mode"] == "max"


def with_method(name, method):
    return type("Changed", (Scoring,), {name: method})


@pytest.mark.parametrize(
    ("make", "words", "own", "expected"),
    [
        (Scoring, ["trainer.monitor=gloss"], [], "trainer.monitor_mode"),
        (Scoring, [], [callbacks.GradientAccumulationScheduler({0: 2})], "trainer.micro_batches"),
        (Scoring, [], [callbacks.StochasticWeightAveraging(0.1)], "trainer.ema"),
        (Scoring, ["tables.modules=[embedding]"], [callbacks.ModelCheckpoint()], "checkpoint.every"),
        (Scoring, [], [Shrinking(), Shrinking()], "state_key"),
        (Clicks, ["task.loss=torch.nn.CrossEntropyLoss"], [Shrinking()], "need a LightningModule"),
        (with_method("backward", lambda self, loss: None), [], [], "overrides backward"),
        (with_method("training_epoch_end", lambda self, outputs: None), [], [], "training_epoch_end"),
        (
            with_method("on_fit_start", lambda self: setattr(self.trainer, "limit_val_batches", 1)),
            [],
            [],
            "val_batches",
        ),
        (with_method("on_save_checkpoint", lambda self, held: held.update(own=object())), [], [], "cannot hold"),
        (with_method("on_save_checkpoint", lambda self, held: held["state_dict"].update(w=0)), [], [], "other values"),
    ],
)
def test_what_cannot_be_honoured_is_refused_before_training(make, words, own, expected):
    model = seeded(make)
    assert expected in refusal(*words, model=model, callbacks=own, **loaders())
    close(on_cpu(model), on_cpu(seeded(make)), 0)


def test_weights_that_on_load_checkpoint_replaces_are_loaded():
    model = with_method("on_load_checkpoint", lambda _, held: held["state_dict"].update({"head.bias": torch.ones(2)}))()
    run = trainkit.run(model=Scoring(), **loaders())
    trainkit.run("command=evaluate", f"checkpoint.load={run['folder']}", model=model, val=loaders()["val"])
    assert model.head.bias.tolist() == [1, 1]


def test_a_failure_reaches_the_callbacks_and_the_loggers():
    told, logger = [], lit.Kept()
    logger.finalize = told.append
    watching = callbacks.LambdaCallback(on_exception=lambda _, model, error: told.append(type(error)))
    with pytest.raises(ZeroDivisionError):
        trained(with_method("on_train_epoch_end", lambda self: 1 / 0), callbacks=[watching, logger])
    assert told == [ZeroDivisionError, "failed"]


def test_a_logger_also_serves_a_plain_model():
    data, logger = torch.utils.data.TensorDataset(torch.randn(8, 2), torch.randn(8, 1)), lit.Kept()
    words = "task.loss=torch.nn.MSELoss", "trainer.log_every=1", "data.batch_size=4"
    run = trainkit.run(*words, model=nn.Linear(2, 1), train=data, callbacks=[logger])
    assert logger.values["train/loss"] == logged(run, "train/loss")
    assert not warnings_of(run)


def test_a_hook_may_copy_tensors_of_several_devices_as_model_checkpoint_does():
    def copy_all(self, *_):
        held = {"card": torch.tensor([2.0], device=self.device), "host": torch.ones(1), **self.state_dict()}
        for name, copied in copy.deepcopy(held).items():
            assert copied.device == held[name].device
            assert copied.tolist() == held[name].tolist()

    layout = "simulate.devices=2", "placement={default:sim:0,embedding:cpu,head:sim:1}", "trainer.max_steps=1"
    trained(with_method("on_train_batch_end", copy_all), *layout)
