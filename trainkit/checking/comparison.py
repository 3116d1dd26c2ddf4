"""One step of an engine beside the reference."""

import contextlib
import logging
from typing import Any, NamedTuple

import torch
from torch import Tensor

from trainkit.base import randomness
from trainkit.base.shards import whole_of
from trainkit.checking.outputs import first_different, output_sums
from trainkit.checking.reference import Reference
from trainkit.config.paths import label, parent
from trainkit.data.sources.source import Batch
from trainkit.engine.gradients import Gradients
from trainkit.engine.state import TrainingState
from trainkit.errors import TrainkitError, one_line
from trainkit.probes.steady import no_dropout
from trainkit.tables.table import Lookup

log = logging.getLogger(__name__)
_UPDATE_TOLERANCE = 1e-3
_UPDATE_TOLERANCE_ON_CARDS = 5e-2  # for dense optimizers, some of which multiply matrices in bf16


class Gap(NamedTuple):
    size: float
    name: str


class Comparison:
    def __init__(self, state: TrainingState, reference: Reference, tolerance: float) -> None:
        self._state, self._engine, self._reference, self._tolerance = state, state.engine, reference, tolerance
        self._ours = Gradients(state)
        self._tables = {table.name: table for table in state.engine.tables.tables}
        self._checks_updates = not state.dense[0].needs_closure
        self._phase = state.phases[-1]
        if not self._checks_updates:
            log.info("This optimizer computes the loss itself, so its update is not checked.")

    def step(self, whole: Batch, own: Batch, number: int) -> dict[str, float]:
        """Returns the largest relative differences, or raises."""
        engine, plain = self._engine, self._reference
        self._copy_dense_weights()
        with no_dropout(plain.model), output_sums(plain.model) as expected_sums, randomness.preserved():
            expected = plain.task(whole[0].fields).loss
            expected.backward()
        together = engine.lockstep.running() if engine.lockstep.in_training else contextlib.nullcontext()
        with no_dropout(engine.model), output_sums(engine.model) as sums, together:
            loss = self._ours.compute(self._phase, engine.weigh(own), number)
        gradients = self._gradients()
        loss_gap, gaps = abs(loss - expected.item()) / max(abs(expected.item()), 1e-6), self._gradient_gaps(gradients)
        if not (loss_gap <= self._tolerance and max(gaps).size <= self._tolerance):
            first = next((gap for gap in gaps if not gap.size <= self._tolerance), max(gaps))
            culprit = first_different(expected_sums, engine.world.gather(sums), self._tolerance / 10)
            raise TrainkitError(
                f"This layout disagrees with plain PyTorch at step {number}: the loss is {loss:.6g} against "
                f"{expected:.6g}, and the gradient of {first.name} differs by {first.size:.1e}. The first module that "
                f"differs is {label(parent(first.name) if culprit is None else culprit)}. "
                "Keep its batch whole, or check task.weight."
            )
        update = self._update(gradients, number) if not self._state.dense[0].needs_closure else None
        log.info(
            f"step {number}: the loss differs by {loss_gap:.1e}, gradients by at most {max(gaps).size:.1e} "
            f"({max(gaps).name})" + (f", and updates by at most {update.size:.1e} ({update.name})" if update else "")
        )
        return {"loss": loss_gap, "gradient": max(gaps).size} | ({"update": update.size} if update else {})

    @torch.no_grad()
    def _copy_dense_weights(self) -> None:
        """Each step starts from equal weights."""
        ours, plain = self._engine, self._reference
        tensors = dict(ours.model.named_parameters()) | dict(ours.model.named_buffers()) | self._state.parameters
        for name, theirs in (
            dict(plain.model.named_parameters()) | dict(plain.model.named_buffers()) | plain.parameters
        ).items():
            if name not in self._tables:
                theirs.copy_(whole_of(tensors[name]).cpu())
            theirs.grad = None

    def _gradients(self) -> dict[str, Tensor]:
        """Copies of the engine's gradients, on the host. A table's is sparse, with the rows of all processes."""
        found = {name: whole_of(each.grad) for name, each in self._state.parameters.items() if each.grad is not None}
        found = {name: grad.to("cpu", copy=True) for name, grad in found.items()}
        merged = {table: lookup.on_host() for table, lookup in self._engine.tables.merged().items()}
        own = {table.name: (ids + table.own.start, grads) for table, (ids, grads) in merged.items()}
        shares = self._engine.world.gather(own)
        for name in (name for name in self._tables if any(name in share for share in shares)):
            ids, grads = map(torch.cat, zip(*(share[name] for share in shares if name in share), strict=True))
            shape = self._tables[name].rows, self._tables[name].width
            found[name] = torch.sparse_coo_tensor(ids[None], grads, shape, check_invariants=True)
        return {name: grad.coalesce() if grad.is_sparse else grad for name, grad in found.items()}

    def _gradient_gaps(self, gradients: dict[str, Tensor]) -> list[Gap]:
        sizes = {}
        for name, parameter in self._reference.parameters.items():
            pair = [each for each in (parameter.grad, gradients.get(name)) if each is not None]
            if any(each.is_sparse for each in pair):
                pair = [each.to_sparse(1).float() for each in pair]
            difference = pair[0] - pair[1] if len(pair) == 2 else next(iter(pair), None)
            sizes[name] = _largest(difference), _largest(parameter.grad)
        floor = max(
            1e-2 * max(scale for _, scale in sizes.values()), 1e-12
        )  # a gradient that should be 0 is all rounding
        return [Gap(gap / max(scale, floor), name) for name, (gap, scale) in sizes.items()]

    def _update(self, gradients: dict[str, Tensor], number: int) -> Gap | None:
        """Both sides step with the engine's gradients, since Adam would magnify the rounding between the two."""
        plain = self._reference.parameters
        rows = {name: grad.indices()[0] for name, grad in gradients.items() if name in self._tables}
        parts: dict[str, Any] = {
            name: rows.get(name, ...) for name in plain if name in rows or name not in self._tables
        }
        before = {name: plain[name].detach()[part].clone() for name, part in parts.items()}
        self._update_reference(gradients)
        self._ours.apply(self._phase, number)
        self._engine.settle()
        gaps = []
        with torch.no_grad():
            for name, part in parts.items():
                found, tolerance = self._weights(name, part)
                gaps.append(Gap(_update_gap(before[name], plain[name][part], found), name))
                if self._checks_updates and not gaps[-1].size <= tolerance:
                    raise TrainkitError(
                        f"This layout disagrees with plain PyTorch at step {number}: the gradients agree, but the "
                        f"update of {name} differs by {gaps[-1].size:.1e} of its size. Check that the optimizer does "
                        f"not depend on the device, or take {label(parent(name))} out of tables.modules if it is "
                        "there."
                    )
                plain[name][part] = found.to(plain[name].dtype)
            self._engine.tables.end_forward()
        return max(gaps) if gaps and self._checks_updates else None

    def _update_reference(self, gradients: dict[str, Tensor]) -> None:
        if not self._checks_updates:
            return
        with randomness.preserved():
            state, obstacle = torch.get_rng_state(), None
            try:
                self._reference.update(gradients)
            except (RuntimeError, AssertionError) as error:
                obstacle = f"does not run on the CPU ({one_line(error)[:100]})"
            if not torch.equal(state, torch.get_rng_state()):
                obstacle = "draws random numbers"
        if obstacle:
            log.info(f"The optimizer {obstacle}, so its update is not checked.")
            self._checks_updates = False

    def _weights(self, name: str, part: Tensor) -> tuple[Tensor, float]:
        """The engine's weights, and how far their update may be from the reference's."""
        if table := self._tables.get(name):
            rows = self._engine.tables.store_of[table].lookup(table, Lookup(part))
            return rows.to("cpu", table.weight.dtype), _UPDATE_TOLERANCE
        parameter = self._state.parameters[name]
        return whole_of(parameter).cpu(), _UPDATE_TOLERANCE if parameter.is_cpu else _UPDATE_TOLERANCE_ON_CARDS


def _largest(values: Tensor | None) -> float:
    if values is not None and values.is_sparse:
        values = values.coalesce().values()
    return float(values.abs().nan_to_num(torch.inf).max()) if values is not None and values.numel() else 0.0


def _update_gap(before: Tensor, expected: Tensor, found: Tensor) -> float:
    """The error of an update relative to its size, not counting the rounding of the weights themselves."""
    rounding = 2 * torch.finfo(found.dtype).eps * torch.maximum(before.abs(), expected.abs())
    excess = ((found - expected).abs() - rounding).clamp(min=0).masked_fill(found == expected, 0)
    update = (expected - before).abs().masked_fill(expected == before, 0)
    return float(excess.double().norm() / update.double().norm().clamp(min=1e-30))
