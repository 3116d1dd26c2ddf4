"""The chat recipe on SmolLM2-135M-Instruct, beside transformers' Trainer.

python benchmarks/chat.py losses [override ...]   all weights, on the same batches; the overrides go to trainkit
python benchmarks/chat.py speed [repeats]         tokens a second with the recipe's adapters
"""

import itertools
import json
import sys
import time
from pathlib import Path
from typing import Any

import peft
import torch
import transformers
from common import in_new_process, interleaved, quietly, ratios, report, scratch, with_tuned_malloc

from trainkit.recipes.chat.sample import generate

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
BATCH, STEPS = 4, 4
RECIPE = (
    *("recipe=chat", f"model.name={MODEL}", "data.train=chats.jsonl", "data.val=null", "data.shuffle=false"),
    *(f"data.batch_size={BATCH}", "trainer.epochs=1", "trainer.log_every=1", "scheduler=null", "callbacks.sample=null"),
)
Example = dict[str, list[int]]


def examples(count: int) -> list[Example]:
    """Writes chats.jsonl, and returns its tokens. SmolLM2's layout is spelt out here, apart from the recipe's code."""
    lines = (generate() / "chats.jsonl").read_text().splitlines()[::3][:count]
    Path("chats.jsonl").write_text("\n".join(lines))
    tokenizer, result = transformers.AutoTokenizer.from_pretrained(MODEL), []
    header, end = tokenizer.encode("<|im_start|>assistant\n"), tokenizer.convert_tokens_to_ids("<|im_end|>")
    for line in lines:
        ids = tokenizer.apply_chat_template(json.loads(line)["messages"])["input_ids"][:-1]  # a line end follows
        labels = [-100] * len(ids)
        for start in (index for index in range(len(header), len(ids)) if ids[index - len(header) : index] == header):
            stop = ids.index(end, start) + 1
            labels[start:stop] = ids[start:stop]
        result.append({"input_ids": ids, "labels": labels})
    return result


def trainer(model: Any, data: list[Example], collator: Any, lr: float) -> transformers.Trainer:
    """With its own defaults: fused AdamW without weight decay, and gradients clipped to 1."""
    model.config.use_cache = False
    arguments = transformers.TrainingArguments(
        "trainer",
        per_device_train_batch_size=BATCH,
        num_train_epochs=1,
        learning_rate=lr,
        lr_scheduler_type="constant",
        train_sampling_strategy="sequential",
        logging_steps=1,
        save_strategy="no",
        report_to="none",
        disable_tqdm=True,
        use_cpu=True,
    )
    made = transformers.Trainer(model, arguments, data_collator=collator, train_dataset=data)
    made.remove_callback(transformers.PrinterCallback)
    return made


def load() -> Any:
    return transformers.AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)


def padding() -> Any:
    return transformers.DataCollatorForSeq2Seq(transformers.AutoTokenizer.from_pretrained(MODEL))


def losses(*overrides: str) -> None:
    data, lr = examples(3 * BATCH), 5e-5
    in_new_process(*RECIPE, "transforms=[]", f"optimizer.lr={lr}", *overrides, folder="run")
    ours = [json.loads(line)["train/loss"] for line in Path("run/metrics.jsonl").read_text().splitlines()]
    peer = trainer(load(), data, padding(), lr)
    peer.train()
    theirs = [each["loss"] for each in peer.state.log_history if "loss" in each]
    difference = max(abs(one - other) / other for one, other in zip(ours, theirs, strict=True))
    detail = ", ".join(f"{one:.6f} and {other:.6f}" for one, other in zip(ours, theirs, strict=True))
    report(
        " ".join(["chat/largest relative difference from Trainer's losses", *overrides]), difference, "< 1e-4", detail
    )


class Clock(transformers.TrainerCallback):
    """Notes when each of Trainer's steps ends."""

    def __init__(self) -> None:
        self.ends: list[float] = []

    def on_step_end(self, *arguments: Any, **keywords: Any) -> None:
        self.ends.append(time.perf_counter())


def speed(repeats: str = "1") -> None:
    """Each side's first step is left out. Trainer is timed both packed into one row and sorted by length."""
    data = examples(STEPS * BATCH)
    first, timed = data[:BATCH], data[BATCH:]
    tokens = sum(len(each["input_ids"]) for each in timed)

    def ours() -> float:
        return quietly(*RECIPE)["samples_per_second"] * tokens / len(timed)

    def peer(order: list[Example], collator: Any) -> float:
        adapters = peft.LoraConfig(task_type="CAUSAL_LM", r=16, lora_alpha=32, target_modules="all-linear")
        made = trainer(peft.get_peft_model(load(), adapters), first + order, collator, 5e-4)
        made.add_callback(clock := Clock())
        made.train()
        return tokens / (clock.ends[-1] - clock.ends[0])

    sides = {
        "trainkit": ours,
        "packed": lambda: peer(timed, transformers.DataCollatorWithFlattening()),
        "sorted": lambda: peer(sorted(timed, key=lambda each: len(each["input_ids"])), padding()),
    }
    rates = interleaved(sides, int(repeats), warm_up=0)
    best = max(rates["packed"], rates["sorted"], key=sum)
    answers = sum(label != -100 for label in itertools.chain.from_iterable(each["labels"] for each in timed))
    detail = ", ".join(f"{name} {sum(each) / len(each):.0f}" for name, each in rates.items())
    detail += f" tokens a second; {answers / tokens:.0%} of the tokens are answers"
    report("chat/tokens a second over Trainer's best", ratios(rates["trainkit"], best), ">= 1.1", detail)


if __name__ == "__main__":
    with_tuned_malloc()
    transformers.utils.logging.disable_progress_bar()
    for name in sys.argv[1:2] or ("losses", "speed"):
        with scratch():
            {"losses": losses, "speed": speed}[name](*sys.argv[2:])
