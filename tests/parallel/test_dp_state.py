"""DataParallel, and what a forward pass changes or must see whole."""

import contextvars
import copy

import pytest
import torch
import torch.nn.functional as F
from models import seeded, vectors
from support import SGD, like_plain, plan_of, refusal
from torch import nn

import trainkit

DP = "parallel.mode=dp", "simulate.devices=2"
MSE = "task.loss=torch.nn.MSELoss"


def normed():
    return nn.Sequential(nn.Sequential(nn.Linear(4, 6), nn.BatchNorm1d(6), nn.Linear(6, 6)), nn.Linear(6, 1))


@pytest.mark.parametrize("modules", ["auto", "['0']"])
def test_batch_norm_sees_the_whole_batch(modules):
    like_plain(normed, vectors(19), *DP, f"parallel.modules={modules}")


@pytest.mark.parametrize(("words", "wrapped"), [((), ["0.0", "0.2", "1"]), (("trainer.eval=['0.1']",), [""])])
def test_what_is_around_a_batch_norm_is_split(words, wrapped):
    modules = plan_of(trainkit.run(*SGD, MSE, *DP, *words, model=normed(), train=vectors(8)))["modules"]
    assert [path for path, module in modules.items() if module["parallel"] == "dp"] == wrapped


class Changes(nn.Module):
    """Changes its state in one way, once it has been called `after` times."""

    def __init__(self, what, after=0):
        super().__init__()
        self.student = nn.Linear(4, 1)
        self.teacher = copy.deepcopy(self.student).requires_grad_(False)
        self.register_buffer("level", torch.zeros(()))
        self.what, self.sizes, self.calls, self.is_on = what, [], 0, not after

    def forward(self, x):
        output = self.student(x) + self.teacher(x) + self.level + 0.01 * (self.calls + len(self.sizes))
        if self.is_on:
            CHANGES[self.what](self, x)
        return output


CHANGES = {
    "a mean in a buffer": lambda module, x: module.level.lerp_(x.mean(), 0.5),
    "a count of rows in a buffer": lambda module, x: module.level.add_(0.01 * len(x)),
    "a count of calls in a buffer": lambda module, x: module.level.add_(0.1),
    "a new buffer": lambda module, x: setattr(module, "level", module.level + 0.1),
    "a counter": lambda module, x: setattr(module, "calls", module.calls + 1),
    "a list": lambda module, x: module.sizes.append(len(x)),
    "a teacher": lambda module, x: setattr(module.teacher.bias, "data", module.student.bias.data * 0.5),
    "a teacher, in place": lambda module, x: module.teacher.bias.data.add_(x.mean()),
}


@pytest.mark.parametrize("what", CHANGES)
def test_state_that_forward_changes(what):
    like_plain(lambda: Changes(what), vectors(), *DP)


class SwitchesOn(nn.Module):
    def __init__(self, what):
        super().__init__()
        self.inner = Changes(what, after=1)

    def forward(self, x):
        self.inner.is_on = len(x) == 8 and bool(x[0, 0] != vectors().tensors[0][0, 0])
        return self.inner(x)


@pytest.mark.parametrize("what", ["a mean in a buffer", "a new buffer", "a counter", "a list"])
def test_a_change_that_the_first_batch_does_not_show(what):
    like_plain(lambda: SwitchesOn(what), vectors(32), *DP, "parallel.modules=[inner]")


def test_a_parameter_that_changes_later_is_refused():
    model = seeded(SwitchesOn, "a teacher")
    assert "teacher.bias" in refusal(*SGD, MSE, *DP, "parallel.modules=[inner]", model=model, train=vectors())


class Cache:
    def __init__(self):
        self.keys = []


class Remembers(nn.Linear):
    def forward(self, x, cache):
        cache.keys.append(super().forward(x))
        return torch.stack(cache.keys).mean(0)


class WithCache(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers, self.last = nn.ModuleList([Remembers(4, 4), Remembers(4, 4)]), nn.Linear(4, 1)

    def forward(self, x):
        cache = Cache()
        for layer in self.layers:
            x = layer(x, cache)
        return self.last(x - x.mean(0))


def test_a_cache_that_layers_fill():
    like_plain(WithCache, vectors(), *DP)


COLLECTED = contextvars.ContextVar("collected", default=None)


class Penalised(nn.Module):
    """A hook collects an inner activation for the loss, as the mixtures of experts in transformers do."""

    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(nn.Linear(4, 4), nn.Tanh(), nn.Linear(4, 1))
        self.body[0].register_forward_hook(self.collect)

    @staticmethod
    def collect(module, inputs, output):
        if COLLECTED.get() is not None:
            COLLECTED.get().append(output)

    def forward(self, x, y):
        COLLECTED.set([])
        return F.mse_loss(self.body(x), y) + sum(hidden.square().mean() for hidden in COLLECTED.get())


def test_activations_that_a_hook_collects():
    like_plain(Penalised, vectors(), *DP, own_loss=True)
