"""LightningModules as people write them, and Lightning's own Trainer to compare with."""

import logging
import warnings

import lightning as L
import torch
import torch.nn.functional as F
import torchmetrics
from torch import nn
from torch.utils.data import DataLoader, TensorDataset, random_split


def samples(count, seed=0):
    generator = torch.Generator().manual_seed(seed)
    ids, x = torch.randint(20, (count,), generator=generator), torch.randn(count, 4, generator=generator)
    return TensorDataset(ids, x, (x.sum(1) + ids % 2 > 0.5).long())


def loaders(count=25, **options):
    """The last training batch has one row, so that one of two processes gets none."""
    return {"train": DataLoader(samples(count), 8, **options), "val": DataLoader(samples(13, 1), 6)}


class Clicks(L.LightningModule):
    def __init__(self, lr=0.05):
        super().__init__()
        self.save_hyperparameters()
        self.embedding, self.body, self.head = nn.Embedding(20, 4), nn.Linear(8, 8), nn.Linear(8, 2)
        self.train_accuracy, self.accuracy = (torchmetrics.Accuracy("multiclass", num_classes=2) for _ in range(2))
        self.scores = torchmetrics.MetricCollection(
            [torchmetrics.classification.BinaryF1Score(), torchmetrics.classification.BinaryAUROC()], prefix="val_"
        )

    def forward(self, ids, x):
        return self.head(self.body(torch.cat([self.embedding(ids), x], 1)).tanh())

    def training_step(self, batch, batch_idx):
        ids, x, y = batch
        logits = self(ids, x)
        loss = F.cross_entropy(logits + torch.tensor([0.0, 0.1], device=self.device), y)
        self.train_accuracy(logits, y)
        self.log("train_loss", loss, on_epoch=True)
        self.log("train_accuracy", self.train_accuracy, on_step=False, on_epoch=True)
        self.log_dict({"place": float(100 * self.current_epoch + batch_idx), "count": float(self.global_step)})
        self.log("ones", y.sum().float(), on_step=False, on_epoch=True, reduce_fx="sum")
        return loss

    def validation_step(self, batch, batch_idx):
        ids, x, y = batch
        logits = self(ids, x)
        self.accuracy.update(logits, y)
        self.scores.update(logits.softmax(1)[:, 1], y)
        self.log_dict({"val_loss": F.cross_entropy(logits, y), "val_accuracy": self.accuracy})
        self.log_dict(self.scores)
        self.log("largest", logits.max(), reduce_fx=torch.max)

    def test_step(self, batch):
        self.log("test_loss", F.cross_entropy(self(*batch[:2]), batch[2]))

    def predict_step(self, batch, batch_idx):
        return self(*batch[:2]).softmax(1)

    def configure_optimizers(self):
        groups = [{"params": self.embedding.parameters(), "lr": 0.1}]
        groups.append({"params": [*self.body.parameters(), *self.head.parameters()]})
        optimizer = torch.optim.AdamW(groups, self.hparams.lr)
        return [optimizer], [torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5)]


class ClosedOver(Clicks):
    """Its loss is made in setup, around a buffer, and its head too."""

    def setup(self, stage):
        self.register_buffer("weights", torch.tensor([0.5, 2.0]))
        self.loss = lambda logits, y: (self.weights * (logits - F.one_hot(y, 2)) ** 2).mean()
        self.head = nn.Linear(8, 2)

    def training_step(self, batch):
        loss = self.loss(self(*batch[:2]), batch[2])
        self.log("lr", self.optimizers().param_groups[0]["lr"])
        return {"loss": loss}

    def configure_optimizers(self):
        optimizer = torch.optim.SGD(self.trainer.model.parameters(), 0.1, momentum=0.9)
        schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.3, self.trainer.estimated_stepping_batches)
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": schedule, "interval": "step"}}


class Hooked(Clicks):
    def __init__(self):
        super().__init__()
        self.teacher, self.best, self.seen = nn.Linear(8, 2).requires_grad_(False), torchmetrics.MinMetric(), 0
        self.embedding.requires_grad_(False)

    def on_train_start(self):
        self.best.reset()

    def on_train_epoch_start(self):
        self.embedding.requires_grad_(self.current_epoch > 0)

    def on_after_batch_transfer(self, batch, dataloader_idx):
        return batch[0], batch[1] * (2 if self.trainer.training else 1), batch[2]

    def on_before_optimizer_step(self, optimizer):
        self.log("head_norm", self.head.weight.grad.norm())

    def configure_gradient_clipping(self, optimizer, gradient_clip_val, gradient_clip_algorithm):
        self.clip_gradients(optimizer, 0.3, "norm")

    def optimizer_step(self, epoch, batch_idx, optimizer, optimizer_closure):
        optimizer.step(closure=optimizer_closure)
        if self.trainer.global_step < 3:
            optimizer.param_groups[1]["lr"] *= 1.5

    def on_train_batch_end(self, outputs, batch, batch_idx):
        self.seen += 1
        self.teacher.weight.data.lerp_(self.head.weight.data, 1 / (1 + self.seen))

    def on_validation_epoch_end(self):
        self.best(self.trainer.callback_metrics["val_loss"])
        self.log("best_loss", self.best.compute())

    def on_save_checkpoint(self, checkpoint):
        checkpoint["seen"] = self.seen

    def on_load_checkpoint(self, checkpoint):
        self.seen = checkpoint["seen"]

    def configure_optimizers(self):
        optimizer = super().configure_optimizers()[0][0]
        plateau = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, "max", patience=0)
        return {"optimizer": optimizer, "lr_scheduler": plateau, "monitor": "val_loss"}


class Adversarial(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.automatic_optimization = False
        self.embedding, self.body, self.head = nn.Embedding(20, 4), nn.Linear(4, 4), nn.Linear(4, 1)

    def training_step(self, batch):
        (ids, real, _), (of_maker, of_critic) = batch, self.optimizers()
        self.toggle_optimizer(of_maker)
        fake = self.body(self.embedding(ids))
        fooling = F.softplus(-self.head(fake)).mean()
        self.manual_backward(fooling)
        self.clip_gradients(of_maker, 0.1)
        of_maker.step()
        of_maker.zero_grad()
        self.untoggle_optimizer(of_maker)
        of_critic.zero_grad()
        self.manual_backward(F.softplus(-self.head(real)).mean())
        self.manual_backward(on_fakes := F.softplus(self.head(fake.detach())).mean())
        of_critic.step()
        self.log_dict({"fooling": fooling, "on_fakes": on_fakes, "count": float(self.global_step)})

    def validation_step(self, batch):
        self.log("val_loss", self.head(batch[1]).mean())

    def on_train_epoch_end(self):
        self.lr_schedulers().step()

    def configure_optimizers(self):
        maker = torch.optim.Adam([*self.embedding.parameters(), *self.body.parameters()], 0.05)
        critic = torch.optim.SGD(self.head.parameters(), 0.1, momentum=0.5)
        return {"optimizer": maker}, {"optimizer": critic, "lr_scheduler": torch.optim.lr_scheduler.StepLR(critic, 1)}


class Tokens(Clicks):
    """A third of its labels are ignored, so the parts of a batch differ in what their losses are means over."""

    def __init__(self):
        super().__init__()
        self.mean_loss, self.f1 = torchmetrics.MeanMetric(), torchmetrics.F1Score("binary")

    def scored(self, batch, stage):
        ids, x, y = batch
        logits, labels = self(ids, x), y.masked_fill(ids % 3 == 0, -100)
        loss, counts = F.cross_entropy(logits, labels), labels != -100
        self.log(f"{stage}_loss", loss, on_step=stage == "train", on_epoch=True)
        self.log(f"{stage}_right", ((logits.argmax(1) == y) * counts).sum() / counts.sum(), batch_size=counts.sum())
        self.log_dict({f"{stage}_item": loss.item(), f"{stage}_perplexity": loss.exp(), f"{stage}_top": logits.max()})
        self.log_dict({f"{stage}_labels": counts.sum().float(), f"{stage}_f1": self.f1(logits.argmax(1), y)})
        self.log(f"{stage}_total", logits.mean() * len(y), on_step=False, on_epoch=True, reduce_fx="sum")
        return loss, logits

    def training_step(self, batch):
        loss, logits = self.scored(batch, "train")
        self.mean_loss(loss)
        self.log("mean_loss", self.mean_loss, on_step=True, on_epoch=True)
        return {"loss": loss, "size": logits.square().mean().sqrt(), "logits": logits}

    def validation_step(self, batch):
        self.scored(batch, "val")

    def on_train_batch_end(self, outputs, batch, batch_idx):
        assert len(outputs["logits"]) == len(batch[0])
        self.head.bias.data += outputs["loss"] - outputs["size"] * self.trainer.callback_metrics["train_item"]

    def configure_optimizers(self):
        optimizer = torch.optim.SGD(self.parameters(), 0.1)
        plateau = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, factor=0.8, patience=0)
        return [optimizer], [{"scheduler": plateau, "monitor": "train_perplexity", "interval": "step"}]


class SharedTokens(Tokens):
    """Since it gathers, the processes share each validation batch."""

    def on_validation_epoch_end(self):
        self.all_gather(0)


class Data(L.LightningDataModule):
    def setup(self, stage):
        self.batch_size = 8 // self.trainer.world_size  # as in lightning-hydra-template
        if stage == "fit":
            self.train, self.val = random_split(samples(40), [27, 13], torch.Generator().manual_seed(1))
        else:
            self.other = samples(11, 2)

    def train_dataloader(self):
        generator = torch.Generator().manual_seed(3)
        return DataLoader(self.train, self.batch_size, shuffle=True, drop_last=True, generator=generator)

    def val_dataloader(self):
        return DataLoader(self.val, self.batch_size)

    def test_dataloader(self):
        return DataLoader(self.other, self.batch_size)


class Kept(L.pytorch.loggers.Logger):
    name, version = "kept", 0

    def __init__(self):
        self.values = {}

    def log_hyperparams(self, *_, **__):
        pass

    def log_metrics(self, metrics, step=None):
        for name, value in metrics.items():
            self.values.setdefault(name, []).append(value)


def trainer(**options):
    logging.getLogger("lightning.pytorch").setLevel(logging.ERROR)
    quiet = dict.fromkeys(["enable_checkpointing", "enable_progress_bar", "enable_model_summary"], False)
    return L.Trainer(accelerator="cpu", logger=Kept(), log_every_n_steps=1, num_sanity_val_steps=0, **quiet | options)


def by_lightning(make, data, epochs=3, **options):
    """Its weights, and every logged value by name."""
    torch.manual_seed(0)
    model, fitting = make(), trainer(max_epochs=epochs, **options)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        fitting.fit(model, *data.values() if isinstance(data, dict) else [data])
    return model.state_dict(), {name: each for name, each in fitting.logger.values.items() if name != "epoch"}
