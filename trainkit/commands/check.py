"""`command=check`: a few steps under the configured layout, beside plain PyTorch on the CPU."""

import contextlib
import copy
import logging
import threading
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from trainkit.base import randomness
from trainkit.base.nested import tensors
from trainkit.base.world import World
from trainkit.build.model import build_model
from trainkit.build.session import Session
from trainkit.checkpoint import weights
from trainkit.config.paths import label, parent
from trainkit.errors import TrainkitError
from trainkit.parallel.trial import no_dropout
from trainkit.tables import setup
from trainkit.trainer.step import Step
from trainkit.trainer.task import Task

log = logging.getLogger(__name__)
_STEPS = 3
_TOLERANCES = {"fp32": 1e-3, "bf16": 1e-1, "fp16": 2e-2}  # relative to the largest value


def run(session: Session) -> dict[str, Any]:
    config, world, source = session.config, session.world, session.splits.get("train")
    plain = _reference(session)
    session.decide(source)
    session.place()
    step = session.make_step("min")
    step.loss_scale = None
    tolerance, worst = _TOLERANCES[config.trainer.precision], {"loss": 0.0, "gradient": 0.0}
    wholes = source.batches(0, 0, 0, 1)
    shares = source.batches(0, 0, world.rank, world.size, config.trainer.micro_batches)
    with contextlib.closing(wholes), contextlib.closing(shares):
        for number, (whole,), batch in zip(range(1, _STEPS + 1), wholes, shares, strict=False):
            _copy_weights(session.model, plain.model, step)
            with no_dropout(plain.model), _outputs(plain.model) as expected_outputs, randomness.preserved():
                expected = plain(whole.fields).loss
                expected.backward()
            counts = [session.task.weight(piece) for piece in batch]
            with no_dropout(session.model), _outputs(session.model) as outputs:
                loss = step.gradients(batch, session.task.shares(counts, world.sum(sum(counts))[0]), number)
            gaps = _gradient_gaps(plain.model, step, world)
            loss_gap = abs(loss - expected.item()) / max(abs(expected.item()), 1e-6)
            name = max(gaps, key=gaps.__getitem__)
            log.info(
                f"step {number}: the loss differs by {loss_gap:.1e}, and gradients by at most {gaps[name]:.1e} ({name})"
            )
            worst = {"loss": max(worst["loss"], loss_gap), "gradient": max(worst["gradient"], gaps[name])}
            if not (loss_gap <= tolerance and gaps[name] <= tolerance):
                name = next((each for each, gap in gaps.items() if not gap <= tolerance), name)
                culprit = _first_different(expected_outputs, world.gather(outputs), tolerance / 10)
                raise TrainkitError(
                    f"This layout disagrees with plain PyTorch at step {number}: "
                    f"the loss is {loss:.6g} against {expected:.6g}, and the gradient of {name} differs by "
                    f"{gaps[name]:.1e}. "
                    f"The first module that differs is {label(parent(name) if culprit is None else culprit)}. "
                    "Keep its batch whole, or check task.weight."
                )
            if not step.optimization.needs_closure:
                step.optimization.step()
    log.info("The layout agrees with plain PyTorch.")
    return {"steps": number, "processes": world.size, "differences": worst}


def _reference(session: Session) -> Task:
    """A second model, in one piece on the CPU. Its embeddings are stock modules."""
    config = session.config
    inventory, tables = build_model(
        config, session.targets, copy.deepcopy(session.given.get("model")), session.hosts.neighbours
    )
    setup.make_rows(tables, config.tables.init_scale, config.seed, World())
    for module in tables.values():
        module.sparse = getattr(module, "mode", "") != "max"
    model = inventory.modules[""].cpu().train()
    if session.weights:
        weights.load(model, session.weights, {}, strict=session.checkpoint is not None)
    return Task(config.task, session.targets, model)


@torch.no_grad()
def _copy_weights(model: nn.Module, plain: nn.Module, step: Step) -> None:
    """Each step starts from equal weights. Of a table, only the rows that the last step used have changed."""
    tables = {id(table.weight): table for table in step.placed.tables.tables}
    for ours, theirs in zip(
        (*model.parameters(), *model.buffers()), (*plain.parameters(), *plain.buffers()), strict=True
    ):
        if id(ours) not in tables:
            theirs.copy_(ours)
        elif theirs.grad is not None:
            ids = theirs.grad.to_sparse(1).coalesce().indices()[0]
            theirs[ids] = tables[id(ours)].fetch(ids).cpu()
        theirs.grad = None
    step.placed.tables.after_forward()


def _gradient_gaps(plain: nn.Module, step: Step, world: World) -> dict[str, float]:
    tables = step.placed.tables
    merged = {id(table.weight): (table, use) for table, use in zip(tables.tables, tables.merged(), strict=True)}
    pairs = []
    for (name, theirs), ours in zip(plain.named_parameters(), step.placed.model.parameters(), strict=True):
        expected, found = (torch.zeros(()) if each.grad is None else each.grad.cpu() for each in (theirs, ours))
        if id(ours) in merged and theirs.grad is not None:
            table, use = merged[id(ours)]
            expected = expected.to_sparse(1).coalesce()
            if use and use.grad is not None:
                found = torch.sparse_coo_tensor(
                    use.ids[None] + table.own.start, use.grad.cpu(), expected.shape, check_invariants=False
                )
            difference = (expected - found if found.is_sparse else expected).coalesce()
            own = (difference.indices()[0] >= table.own.start) & (difference.indices()[0] < table.own.stop)
            pairs.append((name, _largest(difference.values()[own]), _largest(expected.values())))
        else:
            pairs.append((name, _largest(expected.to_dense() - found.to_dense()), _largest(expected.to_dense())))
    floor = max(1e-2 * max(scale for *_, scale in pairs), 1e-12)  # a gradient that should be zero is all rounding
    shares = world.gather({name: gap / max(scale, floor) for name, gap, scale in pairs})
    return {name: max(share[name] for share in shares) for name in shares[0]}


def _largest(values: Tensor) -> float:
    return float(values.abs().nan_to_num(torch.inf).max()) if values.numel() else 0.0


@contextlib.contextmanager
def _outputs(model: nn.Module) -> Iterator[dict[str, list[float]]]:
    """For each module, as they finish: sums over its outputs that do not depend on how rows were split."""
    sums: dict[str, list[float]] = {}
    lock = threading.Lock()

    def add(path: str, output: Any) -> None:
        for values in (
            each.detach().cpu().double() for each in tensors(output) if each.is_floating_point() and each.dim()
        ):
            parts = (
                values.numel(),
                float(values.abs().sum()),
                float((values * values.abs().sqrt()).sum()),
                float(values.abs().pow(1.5).sum()),
            )
            with lock:
                sums[path] = [old + new for old, new in zip(sums.get(path, [0.0] * 4), parts, strict=True)]

    with contextlib.ExitStack() as stack:
        for path, module in model.named_modules():
            stack.enter_context(
                nn.Module.register_forward_hook(module, lambda _, __, output, path=path: add(path, output))
            )  # type: ignore[misc]
        yield sums


def _first_different(
    expected: dict[str, list[float]], shares: list[dict[str, list[float]]], tolerance: float
) -> str | None:
    for path, (count, size, signed, power) in expected.items():
        found = [sum(share.get(path, [0.0] * 4)[index] for share in shares) for index in range(4)]
        if found[0] == count and (
            abs(found[1] - size) > tolerance * size or abs(found[2] - signed) > tolerance * power
        ):
            return path
    return None
