"""Copies between devices that hold up neither card, and that mark the graph where it crosses."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from trainkit.base.transfers import send, side_stream
from trainkit.internals import pytorch


def cross(tensor: Tensor, device: torch.device) -> Tensor:
    """A differentiable copy. Unlike `to`, it does not make either card wait for all that the other has queued."""
    if not pytorch.is_plain_autograd():
        return tensor.to(device)
    goes_to_card = device.type != "cpu" and tensor.layout == torch.strided
    if not (tensor.requires_grad and torch.is_grad_enabled()):
        return _Transit(tensor, device).wait() if goes_to_card else tensor.to(device)
    crossing = Crossing(tensor.device)
    departed = _Depart.apply(tensor, crossing)
    return _Arrive.apply(departed, device, crossing) if goes_to_card else departed.to(device)


def crossing_at(node: Any) -> "Crossing | None":
    """The crossing that starts at this node of the graph, if one does. Its gradient is on the source device."""
    return getattr(node, "starts_crossing", None)


class _Transit:
    """A copy that has been launched. Nothing waits for it until `wait` is called."""

    def __init__(self, tensor: Tensor, device: torch.device) -> None:
        self._event = None
        if tensor.is_cpu:
            self.copy = send(tensor, device)
            return
        runtime = torch.get_device_module(tensor.device)
        main = runtime.current_stream(tensor.device)
        if device.type == "cpu":
            self.copy = tensor.to(device, non_blocking=True)
            self._event = main.record_event()
            return
        purpose = f"{tensor.device} to {device}"
        sending, receiving = side_stream(tensor.device, purpose), side_stream(device, purpose)
        staged = tensor.clone()  # the card's later work may change the original in place
        sending.wait_stream(main)
        with runtime.stream(sending), runtime.stream(receiving):
            self.copy = staged.to(device)
        staged.record_stream(sending)
        self._event = receiving.record_event()

    def wait(self) -> Tensor:
        """From now on, work on the copy's device may use it."""
        if self._event and self.copy.is_cpu:
            self._event.synchronize()
        elif self._event:
            main = torch.get_device_module(self.copy.device).current_stream(self.copy.device)
            main.wait_event(self._event)
            self.copy.record_stream(main)
        return self.copy


@dataclass
class Crossing:
    """A crossing has two nodes, so that its gradient can leave as soon as it is ready, and be waited for much later."""

    source: torch.device
    gradient: _Transit | None = None


class _Depart(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: Tensor, crossing: Crossing) -> Tensor:
        ctx.starts_crossing = crossing
        ctx.set_materialize_grads(False)
        return tensor.detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None) -> tuple[Tensor | None, None]:
        crossing = ctx.starts_crossing
        if crossing.gradient:
            crossing.gradient.wait()
            crossing.gradient = None
        return grad, None


class _Arrive(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: Tensor, device: torch.device, crossing: Crossing) -> Tensor:
        ctx.crossing = crossing
        ctx.set_materialize_grads(False)
        return _Transit(tensor, device).wait()

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None) -> tuple[Tensor | None, None, None]:
        if grad is None:
            return None, None, None
        is_read_at_once = torch.is_grad_enabled() or torch.is_anomaly_enabled()  # for its own derivative, or for NaNs
        if is_read_at_once or grad.layout != torch.strided:
            return cross(grad, ctx.crossing.source), None, None
        ctx.crossing.gradient = _Transit(grad, ctx.crossing.source)
        return ctx.crossing.gradient.copy, None, None
