"""Private interfaces of other libraries are used in one package, and still do what it says."""

import ast
import warnings

import pytest
import torch
import torchmetrics
from support import ROOT
from torch import nn
from torch.overrides import TorchFunctionMode
from torch.utils.checkpoint import checkpoint

from trainkit.internals import pytorch
from trainkit.internals import torchmetrics as metrics
from trainkit.placement import replay

PUBLIC_ALL_THE_SAME = {"_exit", "_make", "_replace", "_asdict"}


def is_private(name):
    return name.startswith("_") and not name.endswith("__") and name not in PUBLIC_ALL_THE_SAME


def test_no_other_package_uses_a_private_name_or_a_mock():
    found = []
    for path in ROOT.glob("trainkit/**/*.py"):
        if path.parent.name in ("internals", "sim"):
            continue
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Attribute) and ast.unparse(node.value) not in ("self", "cls", "super()"):
                found += [f"{path}: {ast.unparse(node)}"] * is_private(node.attr)
            elif isinstance(node, ast.Import | ast.ImportFrom):
                names = ".".join([getattr(node, "module", ""), *(each.name for each in node.names)]).split(".")
                found += [f"{path}: {name}" for name in names if is_private(name) or name == "mock"]
    assert not found


def test_tensors():
    values = torch.tensor([3.0, -4.0])
    view, before = values[:1], pytorch.version(values)
    pytorch.multiply([view], torch.tensor(1.0))
    assert pytorch.version(values) > before and pytorch.base(view) is values is pytorch.base(values)
    assert pytorch.storage_key(view) == pytorch.storage_key(values) != pytorch.storage_key(values.clone())
    assert pytorch.stored_values(values.to_sparse() + values.to_sparse()).sum() == -2
    assert (
        pytorch.norms([values])[0] == 5 and pytorch.norms([values * torch.tensor([torch.nan, 1])], torch.inf)[0].isnan()
    )
    assert pytorch.are_finite([values]) and not pytorch.are_finite([values, values / 0]) and values.tolist() == [3, -4]
    leaf = values.requires_grad_()
    with leaf.register_hook(print):
        assert pytorch.has_gradient_hooks(leaf)
    assert not pytorch.has_gradient_hooks(leaf)


def test_what_offloading_needs():
    values, seen = torch.ones(2, requires_grad=True), []
    alias = values.data
    assert pytorch.has_aliases(values)
    del alias
    assert not pytorch.has_aliases(values)
    assert pytorch.written(torch.ops.aten.add.out, (1, 2), {"out": 3}) == [3]
    with torch.autograd.graph.saved_tensors_hooks(abs, round):
        assert pytorch.saved_tensor_hooks() == (abs, round)
    values.register_hook(lambda _: pytorch.after_backward(lambda: seen.append(values.grad is not None)))
    values.register_hook(lambda _: seen.append(pytorch.running_backward() is not None))
    values.sum().backward()
    torch.vmap(lambda each: seen.append(not pytorch.is_plain_autograd()) or each)(values)
    assert seen == [True] * 3 and pytorch.is_plain_autograd()
    assert pytorch.saved_tensor_hooks() is None and pytorch.running_backward() is None

    optimizer = torch.optim.SGD([values])
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1)
    with optimizer.register_step_pre_hook(print):
        assert pytorch.is_step_watched(optimizer)
    assert not pytorch.is_step_watched(optimizer)
    pytorch.mark_stepped(optimizer)
    with warnings.catch_warnings(action="error"):
        scheduler.step()


def test_operators_and_modes():
    aten, seen = torch.ops.aten, []
    kinds = [
        (pytorch.mutates(each), pytorch.is_in_place(each)) for each in (aten.add.Tensor, aten.add_.Tensor, aten.add.out)
    ]
    assert kinds == [(False, False), (True, True), (True, False)]

    class Sees(TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            seen.append(func)

    pytorch.push_mode(mode := Sees())
    torch.ones(1)
    with pytorch.without_modes():
        torch.zeros(1)
    assert not pytorch.pop_mode(Sees()) and pytorch.pop_mode(mode) and seen == [torch.ones]


def test_autograd():
    leaf, seen = torch.ones((), requires_grad=True), []
    doubled = leaf * 2
    number = pytorch.latest_node()
    doubled.grad_fn.register_hook(lambda *_: seen.append((pytorch.running_node(), pytorch.is_whole_backward())))
    torch.autograd.grad(doubled, leaf, retain_graph=True)
    doubled.backward()
    assert seen == [(number, False), (number, True)] and pytorch.running_node() is None


@pytest.mark.parametrize("reentrant", [True, False])
def test_checkpoints_are_seen(reentrant):
    from trainkit.placement.router import Frame, router

    replay.see_checkpoints()
    frames, leaf = [], torch.ones(2, requires_grad=True)
    with router().running(Frame.on(torch.device("cpu")), checked=False):
        result = checkpoint(
            lambda x: frames.append(router().frames[-1].device.type) or x.sin(), leaf, use_reentrant=reentrant
        )
    result.sum().backward()
    assert frames == ["cpu", "cpu"]


def test_modules_and_optimizers():
    module = nn.BatchNorm1d(2)
    module.register_buffer("scratch", torch.ones(1), persistent=False)
    assert len(pytorch.persistent_buffers(module)) == 3 and pytorch.buffer_slots(module)["scratch"] is module.scratch
    assert isinstance(nn.SyncBatchNorm(2), pytorch.BatchNorm) and "eps" not in pytorch.MODULE_BOOKKEEPING
    for _ in range(2):
        vars(module)[pytorch.call_attribute(module)] = lambda: "ours"
        assert module() == "ours"
        module.compile(backend="eager")
    optimizer = torch.optim.Adam(module.parameters())
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
    optimizer.step()
    assert pytorch.own_attributes(optimizer).keys() <= {"step"}
    assert scheduler.get_last_lr() in scheduler.state_dict().values()
    assert len(pytorch.scheduler_settings(scheduler.state_dict())) == len(scheduler.state_dict()) - 1


def test_openmp_is_found():
    assert pytorch.openmp_parallel()


def test_metrics_merge():
    ours, other, idle = (torchmetrics.MeanAbsoluteError() for _ in range(3))
    other.update(torch.ones(3), torch.zeros(3))
    ours.update(torch.zeros(1), torch.zeros(1))
    metrics.keep_local(ours)
    metrics.merge(ours, lambda own: [own, *((each.update_count, each.metric_state) for each in (other, idle))])
    assert ours.compute() == 0.75
