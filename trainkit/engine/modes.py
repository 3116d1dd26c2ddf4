"""Which modules stay in eval mode while the model trains."""

from collections.abc import Collection

from torch import nn

from trainkit.config.paths import lineage
from trainkit.internals import pytorch


class EvalModes:
    def __init__(
        self, model: nn.Module, named: list[nn.Module], frozen: Collection[nn.Module], given: Collection[nn.Module]
    ) -> None:
        """`named` are the modules of `trainer.eval`, which always do.

        Two kinds do for as long as they are frozen: the `given` ones, which came in eval mode, and those with running
        statistics among the `frozen` ones, which are all within `trainer.freeze`.
        """
        self._model, self._named = model, named
        self._while_frozen = {*given, *filter(_has_statistics, frozen)}
        outermost = set(frozen) - {child for each in frozen for child in each.children()}
        self._never_thawed = {module for each in outermost if not list(each.parameters()) for module in each.modules()}
        self._held = self._frozen_now()

    def _frozen_now(self) -> set[nn.Module]:
        if not self._while_frozen:
            return set()
        return self._while_frozen & {*frozen_modules(self._model).values(), *self._never_thawed}

    def modules(self) -> set[nn.Module]:
        return self._held | {module for each in self._named for module in each.modules()}

    def apply(self) -> None:
        for module in self._named:
            module.eval()
        for module in self._held:
            module.training = False

    def follow_freezing(self) -> None:
        """Let the modules that are no longer frozen train."""
        before, self._held = self._held, self._frozen_now()
        for module in before - self._held:
            module.training = True


def frozen_modules(model: nn.Module) -> dict[str, nn.Module]:
    """A module without parameters counts as frozen if the nearest one with some is."""
    modules = dict(model.named_modules())
    trains: dict[str, bool] = {}
    for path, module in modules.items():
        for parameter in module.parameters(recurse=False):
            trains |= {each: trains.get(each, False) or parameter.requires_grad for each in lineage(path)}
    nearest = {path: next((trains[each] for each in lineage(path) if each in trains), True) for path in modules}
    return {path: module for path, module in modules.items() if not nearest[path]}


def _has_statistics(module: nn.Module) -> bool:
    return any(each.is_floating_point() for each in pytorch.persistent_buffers(module).values())
