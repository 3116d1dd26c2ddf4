"""The loss on the answers, for conversations that are packed into rows where the model keeps them apart."""

import heapq
from collections.abc import Mapping

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence

from trainkit.recipes.chat.abilities import abilities_of
from trainkit.recipes.chat.template import IGNORED

_COSTLY_ROW = 4096  # tokens; in a row of about this length, attention costs as much as the rest of a model


class AnswerLoss:
    """The mean over the answers' tokens. Packing affects only speed: a conversation has the loss that it has alone."""

    def __init__(self, model: str) -> None:
        self._abilities = abilities_of(model)

    def __call__(self, model: nn.Module, batch: Mapping[str, Tensor]) -> Tensor:
        # The last token of a conversation is only ever a target.
        lengths = {index: length - 1 for index, length in enumerate(batch["lengths"].tolist()) if length}
        if not lengths:  # all of these lines were skipped
            lengths = {0: 1}
        rows = pack(lengths, self._abilities.context) if self._abilities.packs else [[index] for index in lengths]

        def in_rows(values: Tensor, padding: int) -> Tensor:
            """Padding comes last in a row, so a causal model needs no mask for it."""
            joined = [torch.cat([values[index, : lengths[index]] for index in row]) for row in rows]
            return pad_sequence(joined, batch_first=True, padding_value=padding)

        ids = batch["input_ids"]
        inputs, targets = {"input_ids": in_rows(ids, 0)}, in_rows(batch["labels"][:, 1:], IGNORED)
        if len(rows) < len(lengths):
            inputs["position_ids"] = in_rows(torch.arange(ids.shape[1], device=ids.device).expand_as(ids), 0)
        if self._abilities.picks_logits:
            inputs["logits_to_keep"] = is_answer = targets != IGNORED
            targets = targets[is_answer]
        logits = model(**inputs, use_cache=False).logits
        return F.cross_entropy(logits.flatten(0, -2).float(), targets.flatten(), ignore_index=IGNORED)


def count_tokens(batch: Mapping[str, Tensor]) -> int:
    return int((batch["labels"] != IGNORED).sum())


def pack(lengths: dict[int, int], widest: int | None) -> list[list[int]]:
    """Deal the keys into the number of rows that costs least: few rows save padding, and short ones attention."""
    longest_first = sorted(lengths, key=lambda key: -lengths[key])

    def dealt(count: int) -> tuple[int, list[list[int]]]:
        rows: list[tuple[int, list[int]]] = [(0, []) for _ in range(count)]
        for key in longest_first:
            filled, keys = rows[0]
            heapq.heapreplace(rows, (filled + lengths[key], [*keys, key]))
        return max(rows)[0], [keys for _, keys in rows]

    choices = [(width, rows) for width, rows in map(dealt, range(1, len(lengths) + 1)) if width <= (widest or width)]
    return min(choices, key=lambda choice: len(choice[1]) * choice[0] * (_COSTLY_ROW + choice[0]))[1]
