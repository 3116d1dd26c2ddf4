"""The rules of `tables.optimizer`, as torch optimizers for sparse gradients."""

import torch


class RowwiseAdagrad(torch.optim.Optimizer):
    def __init__(self, parameters, lr):
        super().__init__(parameters, {"lr": lr})

    @torch.no_grad()
    def step(self):
        for weight in self.param_groups[0]["params"]:
            grad = weight.grad.to_dense()
            total = self.state[weight]["sum"] = self.state[weight].get("sum", 0) + grad.square().mean(1, keepdim=True)
            weight -= self.param_groups[0]["lr"] * grad / (total.sqrt() + 1e-8)


REFERENCES = {
    "sgd": torch.optim.SGD,
    "adagrad": torch.optim.Adagrad,
    "rowwise_adagrad": RowwiseAdagrad,
    "adam": torch.optim.SparseAdam,
}
