"""A 1.1B Llama with parts of it offloaded, beside FSDP2; and models that fit, beside a bare loop."""

import contextlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

import h5py
import torch
import torch.distributed as dist
import transformers
from gpu_common import Comparison, by_hand, with_trainkit
from torch import Tensor, nn

ADAMW = "optimizer={_target_:torch.optim.AdamW,lr:1e-4}"


@dataclass(frozen=True)
class Work:
    card: str
    make: Callable[[], nn.Module]
    fields: Callable[[int], dict[str, Tensor]]  # so many samples
    batch: int
    warm_up: int
    steps: int
    is_bf16: bool = True

    def data(self) -> dict[str, Tensor]:
        torch.manual_seed(0)
        return self.fields(self.batch * (self.warm_up + self.steps))

    def ours(self, *words: str) -> float:
        with h5py.File("samples.h5", "w") as file:
            file.update({name: each.numpy() for name, each in self.data().items()})
        precision = f"trainer.precision={'bf16' if self.is_bf16 else 'fp32'}"
        words = ADAMW, precision, "data.train=samples.h5", f"data.batch_size={self.batch}", *words
        return with_trainkit(*words, card=self.card, warm_up=self.warm_up, steps=self.steps, model=self.make())

    def bare(self) -> float:
        return self._loop(self.make().to(self.card), self.is_bf16)

    def fsdp(self) -> float:
        """Weights, gradients and AdamW stay on the host, which also runs the update."""
        from torch.distributed.fsdp import CPUOffloadPolicy, MixedPrecisionPolicy, fully_shard

        with contextlib.ExitStack() as stack:
            store = dist.FileStore(str(Path("fsdp-store").absolute()), 1)
            dist.init_process_group("cpu:gloo,cuda:nccl", store=store, rank=0, world_size=1)
            stack.callback(dist.destroy_process_group)
            model, precision = self.make(), MixedPrecisionPolicy(torch.bfloat16, torch.float32)
            for module in (*model.model.layers, model):
                fully_shard(module, offload_policy=CPUOffloadPolicy(), mp_policy=precision)
            return self._loop(model, autocasts=False, fused=True)

    def _loop(self, model: nn.Module, autocasts: bool, fused: bool | None = None) -> float:
        optimizer = torch.optim.AdamW(model.train().parameters(), 1e-4, fused=fused)
        columns = {name: each.pin_memory().split(self.batch) for name, each in self.data().items()}

        def step(index: int) -> None:
            fields = {name: each[index].to(self.card, non_blocking=True) for name, each in columns.items()}
            with torch.autocast(torch.device(self.card).type, torch.bfloat16, enabled=autocasts):
                output = model(**fields)
            getattr(output, "loss", output).backward()
            optimizer.step()
            optimizer.zero_grad()

        return by_hand(step, self.card, self.warm_up, self.steps)


class Perceptron(nn.Sequential):
    def __init__(self) -> None:
        super().__init__(nn.Linear(128, 256), nn.ReLU(), nn.Linear(256, 256), nn.ReLU(), nn.Linear(256, 1))

    def forward(self, x: Tensor, y: Tensor) -> Tensor:
        return nn.functional.mse_loss(super().forward(x), y)


def comparisons(card: str, tiny: bool) -> Iterator[Comparison]:
    words, length = (100, 8) if tiny else (32_000, 1024)

    def tokens(count: int) -> dict[str, Tensor]:
        return dict.fromkeys(("input_ids", "labels"), torch.randint(words, (count, length)))

    def vectors(count: int) -> dict[str, Tensor]:
        return {"x": torch.randn(count, 128), "y": torch.randn(count, 1)}

    def llama() -> nn.Module:
        width, inner, layers, heads = (32, 64, 2, 4) if tiny else (2048, 5632, 22, 32)
        config = transformers.LlamaConfig(
            vocab_size=words,
            hidden_size=width,
            intermediate_size=inner,
            num_hidden_layers=layers,
            num_attention_heads=heads,
            num_key_value_heads=4,
            use_cache=False,
        )
        model = transformers.LlamaForCausalLM(config)
        model.gradient_checkpointing_enable({"use_reentrant": False})
        return model

    def gpt2() -> nn.Module:
        shape = {"n_embd": 24, "n_layer": 1, "n_positions": length} if tiny else {}
        return transformers.GPT2LMHeadModel(transformers.GPT2Config(use_cache=False, **shape))

    def work(make: Callable[[], nn.Module], fields: Callable, batch: int, steps: int, is_bf16: bool = True) -> Work:
        return Work(card, make, fields, *((2, 1, 1) if tiny else (batch, max(2, steps // 5), steps)), is_bf16)

    large = work(llama, tokens, batch=32, steps=4)
    sides = {
        "on the card": large.ours,
        "optimizer offloaded": lambda: large.ours("offload.**=optimizer"),
        "weights offloaded": lambda: large.ours("offload.**=weights"),
    }
    ratios = [("optimizer offloaded", "on the card", "0.8"), ("weights offloaded", "on the card", "")]
    if card.startswith("cuda"):  # FSDP2 does not run on simulated cards
        sides["FSDP2 with CPU offload"] = large.fsdp
        ratios.append(("weights offloaded", "FSDP2 with CPU offload", "1"))
    yield Comparison("1.1B Llama, 32,768 tokens", sides, ratios)

    for name, small, target in (
        ("GPT-2, 8,192 tokens", work(gpt2, tokens, batch=8, steps=25), "0.98"),
        ("small MLP, 256 rows", work(Perceptron, vectors, batch=256, steps=1000, is_bf16=False), ""),
    ):
        yield Comparison(name, {"trainkit": small.ours, "bare loop": small.bare}, [("trainkit", "bare loop", target)])
