"""JSON Lines files as a Dataset of conversations. Every line is checked before training starts."""

import hashlib
import json
import logging
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import Dataset

from trainkit.errors import TrainkitError, listing
from trainkit.recipes.chat.abilities import abilities_of
from trainkit.recipes.chat.records import BadLine, Conversation, lines_of, parse
from trainkit.recipes.chat.template import IGNORED, Template

log = logging.getLogger(__name__)

Sample = dict[str, Any]
_NOTHING = np.zeros(0, np.int32)


class Conversations(Dataset[Sample]):
    """A sample for each line: its own keys, `input_ids`, and `labels` to train on or `reply_room`, in tokens.

    A skipped line stays as a sample without tokens, so that every command divides the lines into the same splits.
    """

    def __init__(
        self,
        files: Sequence[str],
        model: str,
        max_tokens: int | None = None,
        truncate: bool = False,
        reply_tokens: int = 256,
        command: str = "train",
        on_error: str = "fail",
    ) -> None:
        self._template, abilities = Template(model), abilities_of(model)
        self._context = abilities.context or np.iinfo(np.int32).max
        self._max_tokens = self._context if max_tokens is None else max_tokens
        self._truncates, self._reply_tokens, self._predicts = truncate, reply_tokens, command == "predict"
        if not 2 <= self._max_tokens <= self._context:
            raise ValueError(f"max_tokens is {max_tokens}, but must be from 2 to {self._context} for this model")
        if reply_tokens < 1:
            raise ValueError(f"reply_tokens is {reply_tokens}, but must be at least 1")

        self._samples: list[Sample] = []
        self._cut = 0
        histories, problems = [], []
        for file in files:
            for number, line in lines_of(file):
                history, sample = [_digest(line)] * 2, {"input_ids": _NOTHING, "labels": _NOTHING}
                try:
                    conversation = parse(line)
                    history = _history(conversation)
                    sample = self._own_keys(conversation) | sample
                    sample |= self._prompt(conversation) if self._predicts else self._example(conversation)
                except BadLine as error:
                    problems.append(f"{file}, line {number}: {error}")
                histories.append(history)
                self._samples.append(sample)
        self._report(files, problems, skips=on_error == "skip" and not self._predicts)

        # trainkit looks for these two attributes on any Dataset.
        self.hold_out_together = _related(histories)
        self.batch_by_length = None if abilities.packs else [len(each["input_ids"]) for each in self._samples]
        if not self._predicts:
            self._describe(files, abilities.packs)

    def __len__(self) -> int:
        return len(self._samples)

    def __getitem__(self, index: int) -> Sample:
        return self._samples[index]

    def _own_keys(self, conversation: Conversation) -> Sample:
        """For predict.keep, data.val.by and data.balance. Training has no use for a second copy of the messages."""
        return {key: each for key, each in conversation.record.items() if self._predicts or not isinstance(each, list)}

    def _prompt(self, conversation: Conversation) -> Sample:
        tokens = self._template.prompt(conversation)
        if len(tokens) >= self._context:
            raise BadLine(f"its {len(tokens):,} tokens leave no room for a reply, as the model takes {self._context:,}")
        return {"input_ids": tokens, "reply_room": min(self._reply_tokens, self._context - len(tokens))}

    def _example(self, conversation: Conversation) -> Sample:
        tokens, labels = self._template.example(conversation)
        most = self._max_tokens
        if len(tokens) > most:
            too_long = f"it has {len(tokens):,} tokens, and data.reader.max_tokens is {most:,}"
            if (labels[:most] == IGNORED).all():
                raise BadLine(f"{too_long}, within which no answer starts")
            if not self._truncates:
                raise BadLine(f"{too_long} (data.reader.truncate=true keeps the start)")
            self._cut += 1
        return {"input_ids": tokens[:most], "labels": labels[:most]}

    def _report(self, files: Sequence[str], problems: list[str], skips: bool) -> None:
        if not self._samples:
            raise TrainkitError(f"{listing(files, 3)}: there are no conversations. Write one on each line, as JSON.")
        if not problems:
            return
        can_skip = not self._predicts and len(problems) < len(self._samples)
        if skips and can_skip:
            log.warning(f"Skipping {len(problems):,} of {len(self._samples):,} lines. {'. '.join(problems[:20])}.")
            return
        count = f" In all, {len(problems):,} of {len(self._samples):,} lines are bad." if len(problems) > 3 else ""
        fix = "Correct or remove such lines" + (", or set data.on_error=skip" if can_skip else "")
        raise TrainkitError(f"{'. '.join(problems[:3])}.{count} {fix}.")

    def _describe(self, files: Sequence[str], packs: bool) -> None:
        lengths = [len(each["labels"]) for each in self._samples]
        learnt = sum(np.count_nonzero(each["labels"] != IGNORED) for each in self._samples)
        cut = f" {self._cut:,} were cut to that length." if self._cut else ""
        how = "packed" if packs else "batched by length, since this model would mix packed ones"
        log.info(
            f"{listing(files, 3)}: {sum(lengths):,} tokens, {learnt:,} of them in answers. "
            f"Conversations have up to {max(lengths):,}, and are {how}.{cut}"
        )


def collate(samples: list[Sample]) -> dict[str, Tensor]:
    """A padded row for each conversation, so that any share of the rows is a batch too. The loss packs them."""
    lengths = [len(each["input_ids"]) for each in samples]

    def padded(key: str, padding: int) -> Tensor:
        rows = np.full((len(samples), max(2, *lengths)), padding, np.int64)  # room for an input and its target
        for row, sample in zip(rows, samples, strict=True):
            row[: len(sample[key])] = sample[key]
        return torch.from_numpy(rows)

    batch = {"input_ids": padded("input_ids", 0), "lengths": torch.tensor(lengths)}
    if "reply_room" in samples[0]:
        return batch | {"room": torch.tensor([each["reply_room"] for each in samples])}
    return batch | {"labels": padded("labels", IGNORED)}


def _digest(value: Any) -> bytes:
    return hashlib.blake2b(json.dumps(value, sort_keys=True).encode(), digest_size=8).digest()


def _history(conversation: Conversation) -> list[bytes]:
    """A digest of all that comes before each answer, and last one of the whole conversation."""
    turns = [
        _digest([each["role"], each["content"].casefold().split(), each.get("tool_calls")]).hex()
        for each in conversation.messages
    ]
    answers = [index for index, each in enumerate(conversation.messages) if each["role"] == "assistant"]
    return [_digest(turns[:end]) for end in (*(answers or [len(turns)]), len(turns))]


def _related(histories: list[list[bytes]]) -> np.ndarray:
    """A group for each conversation: those with the same prompt share one, and so do those that carry it on.

    If that makes one group of all, the prompt is a standing instruction, and only copies belong together.
    """
    last_prompts = {history[-2] for history in histories}
    keys = [next(each for each in history if each in last_prompts) for history in histories]
    if len(set(keys)) == 1:
        keys = [history[-1] for history in histories]
    return np.frombuffer(b"".join(keys), "<i8")
