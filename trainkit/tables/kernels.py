"""Fused CPU kernels for tables, compiled for each row width and type, and cached on disk.

A kernel takes the address of a job (see threads.py) and checks every id that it is given. Each row is owned by
one task, which adds its gradients in input order, so results do not depend on the number of threads.
"""

import functools
from collections.abc import Callable
from typing import Any

import numba
import numpy as np
import torch

from trainkit.base import jit
from trainkit.tables.intrinsics import floats, ints, prefetch, stack_counters, stack_floats, take_ticket
from trainkit.tables.storage import KINDS, OPTIONS, inline, read, row_key, subtract
from trainkit.tables.threads import HEADER

_AHEAD = 24  # rows between a prefetch and its use
_RADIX = 11
_SLOTS = 1 << _RADIX
_LOW = 0xFFFFFFFF  # a key is (row << 32) | the index of its gradient
SORT_WORDS, UPDATE_WORDS = 9, 12  # per table, in a job


def _compile(function: Callable[[int], None], *variant: object) -> Any:
    # A name of its own gives each variant its own cache files, which processes can then write at once.
    function.__name__ = function.__qualname__ = "_".join(map(str, (function.__name__, *variant)))
    return jit.cached(functools.partial(numba.cfunc, "void(int64)", **OPTIONS), function)


@inline
def _prefetch_row(base: int, row: int, row_bytes: int) -> None:
    for offset in range(0, row_bytes, 64):
        prefetch(base + row * row_bytes + offset)


@inline
def _bag(offsets: int, bag: int, bags: int, count: int) -> tuple[int, int]:
    """The range of a bag's ids. Without offsets, each id is a bag."""
    if offsets == 0:
        return bag, bag + 1
    return ints(offsets)[bag], ints(offsets)[bag + 1] if bag + 1 < bags else count


@functools.cache
def lookup(width: int, dtype: torch.dtype) -> Any:
    """Sum the rows of each bag, in float32. Tasks are runs of bags."""
    kind, row_bytes = KINDS[dtype], width * dtype.itemsize

    def lookup(job: int) -> None:
        words = ints(job + 8 * HEADER)
        weight, rows, ids, count = words[0], words[1], ints(words[2]), words[3]
        offsets, bags, padding, out = words[4], words[5], words[6], words[7]
        tasks, total = ints(job)[1], stack_floats(width)
        while True:
            task = take_ticket(job)
            if task >= tasks:
                return
            for bag in range(bags * task // tasks, bags * (task + 1) // tasks):
                start, stop = _bag(offsets, bag, bags, count)
                if not 0 <= start <= stop <= count:
                    ints(job)[2] = 1
                    return
                for d in range(width):
                    total[d] = 0
                for i in range(start, stop):
                    if i + _AHEAD < count:
                        _prefetch_row(weight, ids[i + _AHEAD], row_bytes)
                    if not 0 <= ids[i] < rows:
                        ints(job)[2] = 1
                        return
                    if ids[i] != padding:
                        row = weight + ids[i] * row_bytes
                        for d in range(width):
                            total[d] += read(kind, row, d)
                result = floats(out + bag * width * 4)
                for d in range(width):
                    result[d] = total[d]

    return _compile(lookup, width, kind)


@inline
def _part(row: int, parts: int) -> int:
    """Scatter rows over parts in eights, so that threads seldom write to one cache line of row-wise state."""
    return ((((row >> 3) * 0x9E3779B1) & _LOW) * parts) >> 32


@inline
def _radix_pass(source: int, target: int, length: int, shift: int, mask: int) -> None:
    keys, into, slots = ints(source), ints(target), stack_counters(_SLOTS)
    for k in range(mask + 1):
        slots[k] = 0
    for i in range(length):
        slots[(keys[i] >> shift) & mask] += 1
    before = 0
    for k in range(mask + 1):
        slots[k], before = before, before + slots[k]
    for i in range(length):
        key = keys[i]
        slot = slots[(key >> shift) & mask]
        slots[(key >> shift) & mask] = slot + 1
        into[slot] = key
        prefetch(target + 8 * slot + 64)


@functools.cache
def sort() -> Any:
    """Sort each table's keys by row, stably. A task is one part of one table, and records where its keys lie."""

    def sort(job: int) -> None:
        parts = ints(job)[HEADER]
        while True:
            task = take_ticket(job)
            if task >= ints(job)[1]:
                return
            words, part = ints(job + 8 * (HEADER + 1 + SORT_WORDS * (task // parts))), task % parts
            rows, ids, count, offsets, bags, padding = (
                words[0],
                ints(words[1]),
                words[2],
                words[3],
                words[4],
                words[5],
            )
            start = part  # each part has a spare slot, which lets the loop below go without a branch
            for i in range(count if part else 0):
                start += _part(ids[i], parts) < part
            source, target, length = words[6] + 8 * start, words[7] + 8 * start, 0
            for bag in range(bags):
                first, stop = _bag(offsets, bag, bags, count)
                for i in range(max(first, 0), min(stop, count)):
                    row = ids[i]
                    if not 0 <= row < rows:
                        ints(job)[2] = 1
                        return
                    ints(source)[length] = (row << 32) | bag
                    length += (_part(row, parts) == part) & (row != padding)
            bits = 1
            while (rows - 1) >> bits:
                bits += 1
            passes = (bits + _RADIX - 1) // _RADIX
            digit = (bits + passes - 1) // passes
            for shift in range(32, 32 + bits, digit):
                _radix_pass(source, target, length, shift, (1 << digit) - 1)
                source, target = target, source
            keys, distinct = ints(source), min(length, 1)
            for i in range(1, length):
                distinct += keys[i] >> 32 != keys[i - 1] >> 32
            found = ints(words[8] + 24 * part)
            found[0], found[1], found[2] = source, length, distinct

    return _compile(sort)


@functools.cache
def update(width: int, rule: str, dtype: torch.dtype = torch.float32) -> Any:
    """Add up each row's gradients, and apply a rule. The rule `merge` writes the sums out instead."""
    merge, rowwise, adagrad, adam = (rule == name for name in ("merge", "rowwise_adagrad", "adagrad", "adam"))
    kind, row_bytes = KINDS[dtype], width * dtype.itemsize
    ahead = _AHEAD if dtype == torch.float32 else _AHEAD // 2  # rounding makes each row take longer

    def update(job: int) -> None:
        parts, total = ints(job)[HEADER], stack_floats(width)
        while True:
            task = take_ticket(job)
            if task >= ints(job)[1]:
                return
            address, part = job + 8 * (HEADER + 1 + UPDATE_WORDS * (task // parts)), task % parts
            words, numbers = ints(address), floats(address + 8 * 7)
            found, grads, stride = ints(words[0]), words[1], words[2] * 4
            weight, first, second, step_key = words[3], words[4], words[5], words[6]
            lr, eps, scale, beta1, beta2 = numbers[0], numbers[2], numbers[4], numbers[6], numbers[8]
            keys, length, done = ints(found[3 * part]), found[3 * part + 1], 0
            for earlier in range(part):
                done += found[3 * earlier + 2]
            i = 0
            while i < length:
                row = keys[i] >> 32
                for d in range(width):
                    total[d] = 0
                while i < length and keys[i] >> 32 == row:
                    if i + ahead < length:
                        coming = keys[i + ahead]
                        for offset in range(0, width * 4, 64):
                            prefetch(grads + (coming & _LOW) * stride + offset)
                        if not merge and coming >> 32 != keys[i + ahead - 1] >> 32:
                            _prefetch_row(weight, coming >> 32, row_bytes)
                            if rowwise:
                                prefetch(first + 4 * (coming >> 32))
                            if adagrad or adam:
                                _prefetch_row(first, coming >> 32, width * 4)
                            if adam:
                                _prefetch_row(second, coming >> 32, width * 4)
                    grad = floats(grads + (keys[i] & _LOW) * stride)
                    for d in range(width):
                        total[d] += grad[d]
                    i += 1
                if merge:
                    ints(first)[done] = row
                    for d in range(width):
                        floats(weight + done * width * 4)[d] = total[d]
                    done += 1
                    continue
                if scale != 1:
                    for d in range(width):
                        total[d] *= scale
                rate = lr
                if rowwise:
                    squares = np.float32(0)
                    for d in range(width):
                        squares += total[d] * total[d]
                    floats(first)[row] += squares / np.float32(width)
                    rate = lr / (np.sqrt(floats(first)[row]) + eps)
                elif adagrad:
                    sums = floats(first + row * width * 4)
                    for d in range(width):
                        sums[d] += total[d] * total[d]
                        total[d] /= np.sqrt(sums[d]) + eps
                elif adam:
                    means, variances = floats(first + row * width * 4), floats(second + row * width * 4)
                    for d in range(width):
                        variances[d] += (total[d] * total[d] - variances[d]) * beta2
                    for d in range(width):
                        means[d] += (total[d] - means[d]) * beta1
                    for d in range(width):
                        total[d] = means[d] / (np.sqrt(variances[d]) + eps)
                subtract(kind, weight + row * row_bytes, width, rate, total, row_key(step_key, row))

    return _compile(update, width, rule, kind)


@inline
def _scramble(number: Any, shift: int, factor: int) -> np.uint32:
    """In 32 bits, which every processor with vectors can multiply eight at a time."""
    bits = np.uint32(number)
    return np.uint32(np.uint32(bits ^ (bits >> np.uint32(shift))) * np.uint32(factor))


@functools.cache
def fill() -> Any:
    """Uniform values, each a hash of the seed, its row in the whole table and its column."""

    def fill(job: int) -> None:
        words, tasks = ints(job + 8 * HEADER), ints(job)[1]
        weight, rows, width, first, seed = words[0], words[1], words[2], words[3], words[4]
        scale = floats(job + 8 * (HEADER + 5))[0]
        while True:
            task = take_ticket(job)
            if task >= tasks:
                return
            for row in range(rows * task // tasks, rows * (task + 1) // tasks):
                values, key = floats(weight + row * width * 4), row_key(seed, first + row)
                low, high = np.uint32(key), np.uint32(key >> np.uint64(32))
                for d in range(width):
                    bits = _scramble(low + np.uint32(d) * np.uint32(0x9E3779B1), 16, 0x85EBCA6B)
                    bits = _scramble(_scramble(bits ^ high, 13, 0xC2B2AE35), 16, 0x9E3779B1)
                    values[d] = np.float32(np.int32(np.int32(bits) >> 8)) * scale

    return _compile(fill)
