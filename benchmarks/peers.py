"""FBGEMM's table, as TorchRec uses it on the CPU."""

import torch
from fbgemm_gpu.split_embedding_configs import EmbOptimType
from fbgemm_gpu.split_table_batched_embeddings_ops_common import EmbeddingLocation
from fbgemm_gpu.split_table_batched_embeddings_ops_training import ComputeDevice, SplitTableBatchedEmbeddingBagsCodegen

_RULES = {
    "sgd": EmbOptimType.EXACT_SGD,
    "adagrad": EmbOptimType.EXACT_ADAGRAD,
    "rowwise_adagrad": EmbOptimType.EXACT_ROWWISE_ADAGRAD,
}


class FbgemmBag(torch.nn.Module):
    """Takes [bags, ids] like nn.EmbeddingBag, and updates itself in the backward pass."""

    def __init__(self, rows: int, width: int, rule: str, lr: float) -> None:
        super().__init__()
        self.table = SplitTableBatchedEmbeddingBagsCodegen(
            [(rows, width, EmbeddingLocation.HOST, ComputeDevice.CPU)],
            optimizer=_RULES[rule],
            learning_rate=lr,
            eps=1e-10 if rule == "adagrad" else 1e-8,
        )
        self.offsets: dict[torch.Size, torch.Tensor] = {}

    def forward(self, ids: torch.Tensor) -> torch.Tensor:
        if ids.shape not in self.offsets:
            self.offsets[ids.shape] = torch.arange(0, ids.numel() + 1, ids.shape[1])
        return self.table(ids.view(-1), self.offsets[ids.shape])
