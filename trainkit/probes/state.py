"""State that a forward pass changes, such as a moving average or a counter."""

import contextlib
import zlib
from collections.abc import Callable, Collection, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from trainkit.base.nested import map_tensors
from trainkit.base.snapshot import Snapshot
from trainkit.data.sources.source import Batch
from trainkit.internals import pytorch, torchmetrics
from trainkit.probes.built import BuiltModel
from trainkit.probes.steady import steadily

State = dict[str, Any]  # tensors and numbers, by path
_LARGE = 2**20 + 1


def state_of(built: BuiltModel) -> State:
    """Parameters, buffers and attributes. Metrics and tables have their own ways of being divided."""
    modules, metrics = built.task.modules(), torchmetrics.parts_in(built.task.with_loss())
    tables, found = {id(each.weight) for each in built.tables.values()}, {}
    for path, module in modules.items():
        attributes = {name: each for name, each in vars(module).items() if name not in pytorch.MODULE_BOOKKEEPING}
        own = dict(module.named_parameters(recurse=False)) | dict(module.named_buffers(recurse=False)) | attributes
        for name, value in own.items() if module not in metrics else ():
            is_dense = isinstance(value, Tensor) and value.layout == torch.strided and not nn.parameter.is_lazy(value)
            if (is_dense and id(value) not in tables) or isinstance(value, int | float):
                found[f"{path}.{name}".lstrip(".")] = value
    return found


@contextlib.contextmanager
def nudged(built: BuiltModel) -> Iterator[None]:
    """Move each trained weight a little, as a step would. A teacher that starts as a copy follows only then."""
    tables, heads = {id(each.weight) for each in built.tables.values()}, []
    for each in built.model.parameters():
        is_plain = type(each) is nn.Parameter and each.requires_grad and each.layout == torch.strided
        if is_plain and each.is_contiguous() and id(each) not in tables:
            head = each.data.view(-1)[:8]
            heads.append((head, head.clone()))
            head += 0.01
    yield
    for head, before in heads:
        head.copy_(before)


def changed_by_forward(built: BuiltModel, batches: list[Batch]) -> list[str]:
    """A probe. It compares checksums, since a copy of all weights might not fit."""
    if not batches:
        return []
    built.task.prepare_for_probe()
    with nudged(built):
        before = {name: _checksum(each) for name, each in state_of(built).items()}
        steadily(built.model, lambda: built.run(map_tensors(Tensor.clone, batches[0][0].fields)))
        return [name for name, each in state_of(built).items() if _checksum(each) != before.get(name)]


def _checksum(value: Any) -> object:
    if not isinstance(value, Tensor):
        return repr(value)
    own = value.to_local() if hasattr(value, "to_local") else value
    numbers = own.detach().cpu().resolve_conj().contiguous().view(-1)
    return value.shape, zlib.crc32(numbers.view(torch.uint8).numpy().data)


class Rewinder:
    """Runs the model from its first state again and again."""

    def __init__(self, built: BuiltModel, changing: Collection[str]) -> None:
        self._built, self._changing = built, changing
        self._stored = set(built.model.state_dict())
        if isinstance(built.task.loss, nn.Module):
            self._stored |= set(built.task.loss.state_dict(prefix="task.loss."))

    def _now(self) -> State:
        return {name: each for name, each in state_of(self._built).items() if name in self._changing}

    def rewound(self) -> contextlib.AbstractContextManager[None]:
        tensors = [each for each in self._now().values() if isinstance(each, Tensor)]
        return Snapshot(self._built.task.with_loss(), tensors).rewound()

    def after(self, batch: Batch) -> State:
        with self.rewound():
            for micro_batch in batch:
                self._built.run(micro_batch.fields)
            return {
                name: each.detach().clone() if isinstance(each, Tensor) else each for name, each in self._now().items()
            }

    def matters(self, name: str, whole: Batch, is_unchanged: Callable[[], bool]) -> bool:
        """Whether a checkpoint holds this, or garbage in it changes a result. Many attributes only keep an output."""
        if name in self._stored:
            return True
        with self._spoiled(name, whole):
            try:
                return not is_unchanged()
            except Exception:
                return True

    @contextlib.contextmanager
    def _spoiled(self, name: str, whole: Batch) -> Iterator[None]:
        path, _, attribute = name.rpartition(".")
        value, module = self.after(whole).get(name), self._built.task.modules()[path]
        with self.rewound():
            if isinstance(value, Tensor):
                setattr(module, attribute, value + (torch.nan if value.is_floating_point() else _LARGE))
            elif value is not None:
                setattr(module, attribute, value + _LARGE)
            yield


def are_alike(one: Any, other: Any) -> bool:
    one, other = torch.as_tensor(one), torch.as_tensor(other)
    if one.shape != other.shape or not one.is_floating_point():
        return torch.equal(one, other)
    return torch.allclose(one, other.to(one), rtol=max(1e-6, torch.finfo(one.dtype).eps), atol=1e-9, equal_nan=True)
