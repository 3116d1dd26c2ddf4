"""LightningModules and DataModules, against Lightning's own Trainer."""

import h5py
import lit
import pytest
import torch
from lit import Adversarial, Clicks, ClosedOver, Data, Hooked, by_lightning, loaders
from models import seeded
from support import DDP, close, lines, logged, on_cpu, refusal, warnings_of, weights
from torch.utils.data import DataLoader

import trainkit

EPOCHS = "trainer.epochs=3", "trainer.log_every=1"
SPLIT = "simulate.devices=2", "placement={default:sim:0,embedding:cpu,head:sim:1}"
MODULES = "Clicks", "ClosedOver", "Hooked", "Adversarial"


def fit(name, *words):
    return trainkit.run(f"model=lit.{name}", *EPOCHS, *words, **loaders())


def agrees(run, expected):
    close(weights(run), expected[0])
    assert len(expected[1]) > 2
    for name, values in expected[1].items():
        assert logged(run, name) == pytest.approx(values, abs=1e-5), name


@pytest.mark.slow
@pytest.mark.parametrize("name", MODULES)
@pytest.mark.parametrize("layout", [(), SPLIT], ids=["cpu", "split"])
def test_weights_and_logged_values_are_lightnings(name, layout):
    run = fit(name, *layout)
    agrees(run, by_lightning(getattr(lit, name), loaders()))
    assert not warnings_of(run)


@pytest.mark.parametrize("name", MODULES)
def test_two_processes_share_lightnings_batch(name, two_ranks):
    agrees(two_ranks(lambda: fit(name, *DDP)), by_lightning(getattr(lit, name), loaders()))


@pytest.mark.slow
@pytest.mark.parametrize(
    "words",
    [
        ["trainer.micro_batches=3"],
        ["simulate.devices=2", "parallel.mode=dp"],
        ["simulate.devices=1", "offload.body=weights", "offload.head=optimizer"],
    ],
    ids=["micro-batches", "dp", "offload"],
)
def test_other_ways_to_take_the_same_step(words):
    agrees(fit("Clicks", *words), by_lightning(Clicks, loaders()))


@pytest.mark.parametrize("words", [(), (*SPLIT, "parallel.pipeline=true")], ids=["cpu", "pipeline"])
def test_micro_batches_log_and_return_the_whole_batchs_values(words):
    agrees(fit("Tokens", "trainer.micro_batches=3", *words), by_lightning(lit.Tokens, loaders()))


@pytest.mark.parametrize(("name", "parts"), [("Tokens", 2), ("SharedTokens", 1)])
def test_processes_log_and_return_the_whole_batchs_values(name, parts, two_ranks):
    run = two_ranks(lambda: fit(name, *DDP, f"trainer.micro_batches={parts}"))
    agrees(run, by_lightning(lit.Tokens, loaders()))


@pytest.mark.parametrize("words", [("trainer.log_every=50",), ("trainer.log_every=3", "checkpoint.every=2")])
def test_a_value_of_steps_and_epochs_is_the_epochs_once_that_has_ended(words):
    class Plateau(Clicks):
        def configure_optimizers(self):
            optimizer = torch.optim.SGD(self.parameters(), 0.5)
            plateau = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, factor=0.5, patience=0)
            return {"optimizer": optimizer, "lr_scheduler": plateau, "monitor": "train_loss"}

        def on_train_epoch_start(self):
            self.head.bias.data[0] += self.trainer.callback_metrics.get("train_loss", 0)

        on_train_end = on_train_epoch_start

    model = seeded(Plateau)
    trainkit.run("trainer.epochs=5", *words, model=model, **loaders())
    close(on_cpu(model), by_lightning(Plateau, loaders(), epochs=5)[0])


def test_a_monitored_value_that_the_parts_do_not_give_is_refused():
    class Spread(lit.Tokens):
        def training_step(self, batch):
            outputs = super().training_step(batch)
            self.log("train_perplexity", outputs["logits"].std())
            return outputs

    assert "train_perplexity is monitored" in refusal("trainer.micro_batches=2", model=Spread(), **loaders())


@pytest.mark.slow
@pytest.mark.parametrize("name", MODULES)
@pytest.mark.parametrize("stop", [6, 8])
def test_a_resume_under_another_layout_is_the_unbroken_run(name, stop):
    stopper = f"callbacks.stop={{_target_:models.Fault,how:stop,step:{stop}}}"
    fit(name, stopper, "hydra.run.dir=run")
    agrees(fit(name, *SPLIT, "hydra.run.dir=run", "checkpoint.load=auto"), by_lightning(getattr(lit, name), loaders()))


def test_two_processes_resume_as_one_in_the_middle_of_an_epoch(two_ranks):
    two_ranks(lambda: fit("Hooked", *DDP, "trainer.max_steps=6", "hydra.run.dir=run"))
    agrees(fit("Hooked", "hydra.run.dir=run", "checkpoint.load=auto"), by_lightning(Hooked, loaders()))


def test_a_schedule_that_reads_the_length_follows_a_longer_run():
    fit("ClosedOver", "trainer.epochs=2", "hydra.run.dir=run")
    run = fit("ClosedOver", "hydra.run.dir=run", "checkpoint.load=auto")
    assert logged(run, "lr")[8:] == pytest.approx(by_lightning(ClosedOver, loaders())[1]["lr"][8:])
    assert "the length of the run" in warnings_of(run)


def test_a_datamodule_trains_is_scored_and_predicts(two_ranks):
    words = "model=lit.Clicks", "data.module=lit.Data", *EPOCHS
    expected = by_lightning(Clicks, Data())
    agrees(two_ranks(lambda: trainkit.run(*words, *DDP)), expected)
    trainkit.run(*words, "trainer.max_steps=4", "hydra.run.dir=run")
    agrees(trainkit.run("from_run=run", "trainer.max_steps=null", "hydra.run.dir=run", *SPLIT), expected)

    (model := Clicks()).load_state_dict(expected[0])
    scores = lit.trainer().test(model, Data(), verbose=False)[0] | {"val/loss": expected[1]["val_loss"][-1]}
    scored = trainkit.run("from_run=run", "command=evaluate")["metrics"]
    assert {name: scored[name] for name in scores} == pytest.approx(scores, abs=1e-5)
    trainkit.run("from_run=run", "command=predict", "output=scores.h5")
    with h5py.File("scores.h5") as file:
        close(torch.tensor(file["output"][:]), model(*lit.samples(11, 2)[:][:2]).softmax(1).detach())


@pytest.mark.slow
def test_a_table_leaves_the_modules_optimizer():
    class Plain(Clicks):
        def configure_optimizers(self):
            return torch.optim.Adagrad(self.parameters(), 0.1)

    torch.manual_seed(0)
    table = "tables={modules:[embedding],optimizer:adagrad,lr:0.1}"
    run = trainkit.run(*EPOCHS, *SPLIT, table, model=Plain(), **loaders())
    agrees(run, by_lightning(Plain, loaders()))


def test_clipping_by_config_and_the_check_command():
    agrees(fit("Clicks", "trainer.clip_norm=0.2"), by_lightning(Clicks, loaders(), gradient_clip_val=0.2))
    assert fit("ClosedOver", "command=check", *SPLIT)["steps"] == 3


def test_the_module_goes_back_to_lightning_afterwards():
    torch.manual_seed(0)
    model = Clicks()
    trainkit.run(*EPOCHS, model=model, **loaders())
    expected = by_lightning(Clicks, loaders())
    close(on_cpu(model), expected[0])
    found = lit.trainer().validate(model, loaders()["val"], verbose=False)[0]
    assert found["val_loss"] == pytest.approx(expected[1]["val_loss"][-1], abs=1e-5)


def test_the_monitor_may_name_a_logged_value_and_the_module_may_stop():
    class Stops(Clicks):
        def on_train_epoch_end(self):
            self.trainer.should_stop = self.current_epoch == 1
            self.logger.experiment.add_text("note", "hello", self.global_step)

    run = trainkit.run(
        *EPOCHS,
        "trainer.monitor=val_accuracy",
        "trainer.monitor_mode=max",
        "hydra.run.dir=run",
        model=Stops(),
        **loaders(),
    )
    assert run["steps"] == 8 and run["best"]["value"] == max(logged(run, "val_accuracy"))
    assert {line["epoch"] for line in lines(run)} == {0, 1}


def test_a_modules_own_metric_says_which_way_is_better():
    run = trainkit.run(*EPOCHS, "trainer.monitor=accuracy", model=Named(), **loaders())
    assert run["best"]["value"] == max(logged(run, "accuracy")) > min(logged(run, "accuracy"))


def test_predict_step_may_return_a_tuple():
    model = Named()
    trainkit.run("command=predict", "data.test={_target_:lit.samples,count:5,seed:0}", "output=out.h5", model=model)
    ids, x, y = lit.samples(5, 0)[:]
    with h5py.File("out.h5") as file:
        assert file["output_0"][:].tolist() == y.tolist()
        close(torch.tensor(file["output_1"][:]), model(ids, x).detach())


class Named(Clicks):
    def on_validation_epoch_end(self):
        self.log("accuracy", self.accuracy.compute() + self.current_epoch)

    def predict_step(self, batch):
        return batch[2], self(*batch[:2])


def test_what_the_config_replaces_is_named():
    assert "configure_optimizers is not used" in warnings_of(
        trainkit.run("optimizer.lr=0.5", model=Clicks(), **loaders())
    )
    said = warnings_of(trainkit.run("task.loss=torch.nn.CrossEntropyLoss", model=Clicks(), **loaders()))
    assert "plain module" in said and "training_step" in said


@pytest.mark.parametrize("hook", ["on_save_checkpoint", "on_validation_start", "on_validation_model_eval"])
def test_a_plain_run_may_not_skip_hooks(hook):
    model = type("Own", (Clicks,), {hook: lambda self, *_: None})()
    said = refusal("task.loss=torch.nn.CrossEntropyLoss", model=model, **loaders())
    assert "would not be called" in said and hook in said


@pytest.mark.parametrize(
    ("name", "word", "expected"),
    [
        ("Adversarial", "trainer.micro_batches=2", "manual optimization"),
        ("Adversarial", "trainer.clip_norm=1", "self.clip_gradients"),
        ("Adversarial", "tables.modules=[embedding]", "placement.<path>=cpu"),
        ("Hooked", "trainer.precision=fp16", "scaled gradients"),
        ("Hooked", "tables.modules=[embedding]", "trainer.clip_norm"),
        ("Hooked", "task.loss=torch.nn.CrossEntropyLoss", "on_train_batch_end"),
        ("Clicks", "scheduler={warmup:2}", "makes its own"),
        ("Clicks", "trainer.monitor=val_acc", "val_accuracy"),
    ],
)
def test_what_cannot_work_is_refused(name, word, expected):
    assert expected in refusal(f"model=lit.{name}", word, **loaders())


def test_mistakes_in_a_module_are_named(two_ranks):
    class Curious(Clicks):
        def on_train_start(self):
            assert not hasattr(self.trainer, "profiler")
            print(self.trainer.fit_loop.epoch_progress)

    class Direct(Adversarial):
        def training_step(self, batch):
            self.head(batch[1]).mean().backward()

    class Several(Clicks):
        def val_dataloader(self):
            return [DataLoader(lit.samples(4))] * 2

    assert "self.trainer.fit_loop.epoch_progress" in refusal(model=Curious(), **loaders())
    assert "several loaders" in refusal(model=Several(), train=loaders()["train"])
    assert "manual_backward" in two_ranks(lambda: refusal(*DDP, model=Direct(), **loaders()))
