"""The Python side of the kernels: tensors in, addresses out. One call serves all tables of a width and type."""

import functools
import struct
import zlib
from collections.abc import Sequence
from dataclasses import dataclass
from types import ModuleType

import torch
from torch import Tensor

from trainkit.base.transfers import pinned_empty
from trainkit.errors import TrainkitError
from trainkit.tables import rules, threads
from trainkit.tables.table import Lookup, Table, offsets_message

_WORTH_A_THREAD = 1 << 15  # numbers
_FILLED_AT_ONCE = 1 << 21


@functools.cache
def _kernels() -> ModuleType:
    """Import the kernels on first use. Numba is slow to import, and a model without tables never needs it."""
    from trainkit.tables import kernels

    return kernels


def _word(number: float) -> int:
    """A float32, as a word of a job."""
    return int.from_bytes(struct.pack("f", number), "little")


def _address(tensor: Tensor | None) -> int:
    return 0 if tensor is None else tensor.data_ptr()


def pooled(table: Table, lookup: Lookup, card: torch.device | None) -> Tensor:
    """The sum of each bag's rows. Beside a card, they go straight into pinned memory."""
    shape = lookup.bags, table.width
    out = pinned_empty(shape, torch.float32, card) if card else torch.empty(shape, dtype=torch.float32, device="cpu")
    count = lookup.ids.shape[0]
    words = table.weight.data_ptr(), table.rows, lookup.ids.data_ptr(), count, _address(lookup.offsets), lookup.bags
    tasks = min(4 * torch.get_num_threads(), 1 + count * table.width // _WORTH_A_THREAD)
    if not threads.run(
        _kernels().lookup(table.width, table.weight.dtype), tasks, (*words, lookup.skipped, out.data_ptr())
    ):
        table.check(lookup.ids)
        raise TrainkitError(offsets_message(table.path))
    return out


@dataclass(frozen=True)
class Sorted:
    """One table's ids in row order."""

    table: Table
    lookup: Lookup
    parts: int
    scratch: Tensor  # starts with each part's findings, which point into the rest


def sort(lookups: Sequence[tuple[Table, Lookup]], threaded: bool = True) -> list[Sorted]:
    if not lookups:
        return []
    work = [lookup.ids.shape[0] * table.width for table, lookup in lookups]
    wanted = -(-torch.get_num_threads() * max(work) // max(sum(work), 1))  # many tables keep the threads busy
    parts = max(1, min(wanted, max(work) // _WORTH_A_THREAD, 16))
    words, result = [parts], []
    for table, lookup in lookups:
        count = lookup.ids.shape[0]
        keys, findings = count + parts, 3 * parts
        scratch = torch.empty(findings + 2 * keys, dtype=torch.int64, device="cpu")
        start = scratch.data_ptr()
        first = start + 8 * findings
        words += [table.rows, lookup.ids.data_ptr(), count, _address(lookup.offsets), lookup.bags, lookup.padding]
        words += [first, first + 8 * keys, start]
        result.append(Sorted(table, lookup, parts, scratch))
    if not threads.run(_kernels().sort(), parts * len(lookups), words, threaded and sum(work) > _WORTH_A_THREAD):
        for table, lookup in lookups:
            table.check(lookup.ids)
    return result


def _gradient_words(item: Sorted) -> list[int]:
    assert item.lookup.grad is not None
    if item.lookup.grad.stride(1) != 1:
        item.lookup.grad = item.lookup.grad.contiguous()
    return [item.scratch.data_ptr(), item.lookup.grad.data_ptr(), item.lookup.grad.stride(0)]


def merge(item: Sorted) -> Lookup:
    """Each distinct id once, with the sum of its gradients."""
    distinct = int(item.scratch[2 : 3 * item.parts : 3].numpy().sum())
    ids, sums = (torch.empty(distinct, dtype=torch.int64), torch.empty(distinct, item.table.width, dtype=torch.float32))
    words = [item.parts, *_gradient_words(item), sums.data_ptr(), ids.data_ptr(), *[0] * 7]
    threads.run(_kernels().update(item.table.width, "merge"), item.parts, words)
    return Lookup(ids, grad=sums, is_merged=True)


def update(items: Sequence[Sorted], lr: float, scale: float) -> None:
    jobs: dict[tuple[int, torch.dtype], list[int]] = {}
    constants = _word(scale), _word(1 - rules.BETAS[0]), _word(1 - rules.BETAS[1])
    for item in items:
        table = item.table
        state = [*map(_address, table.state.values()), 0, 0][:2]
        jobs.setdefault((table.width, table.weight.dtype), []).extend(
            (
                *(*_gradient_words(item), table.weight.data_ptr(), *state, table.step_key()),
                *(_word(rules.step_size(table.rule, lr, table.steps)), _word(rules.EPS[table.rule]), *constants),
            )
        )
    for (width, dtype), words in jobs.items():
        parts, rule = items[0].parts, items[0].table.rule
        tasks = parts * len(words) // _kernels().UPDATE_WORDS
        threads.run(_kernels().update(width, rule, dtype), tasks, [parts, *words])


def fill(values: Tensor, first_row: int, name: str, seed: int, scale: float) -> None:
    """Initial rows that depend only on the seed, the table's name and their own number."""
    key = (zlib.crc32(f"{seed} {name}".encode()) * 0x2545F4914F6CDD1D) % 2**63

    def in_float32(rows: Tensor, start: int) -> Tensor:
        words = rows.data_ptr(), *rows.shape, start, key, _word(scale / 2**23)
        threads.run(_kernels().fill(), 1 + rows.numel() // 2**18, words)
        return rows

    if values.dtype == torch.float32:
        in_float32(values, first_row)
        return
    step = max(1, _FILLED_AT_ONCE // max(1, values.shape[1]))
    scratch = torch.empty(min(step, len(values)), values.shape[1], dtype=torch.float32, device="cpu")
    for start in range(0, len(values), step):
        values[start : start + step] = in_float32(scratch[: len(values) - start], first_row + start)
