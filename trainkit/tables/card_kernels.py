"""Triton kernels for tables on a card. card_operators.py holds their twins.

A program works on a tile: TILE rows, each padded to COLUMNS, a power of two. A row is found by its address, which
may be in the cache, in the card's memory or in mapped host memory. Nothing that is computed depends on which.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from trainkit.base.devices import simulator
from trainkit.tables import group as faults
from trainkit.tables import rounding, rules
from trainkit.tables.group import Group
from trainkit.tables.runs import FAN_IN, Runs, strides
from trainkit.tables.table import Lookup, Table

_TILE_NUMBERS = 1024
_BAD_ID, _BAD_OFFSETS, _FAN_IN = map(tl.constexpr, (faults.BAD_ID, faults.BAD_OFFSETS, FAN_IN))
_FIRST_DECAY, _SECOND_DECAY = (tl.constexpr(1 - beta) for beta in rules.BETAS)
_ROW_STRIDE, _FIRST_MIX, _SECOND_MIX = map(tl.constexpr, (rounding.ROW_STRIDE, rounding.FIRST_MIX, rounding.SECOND_MIX))
_FP16_NORMAL = tl.constexpr(rounding.FP16_NORMAL)
# Triton would compile a kernel again whenever one of these is 1, or a multiple of 16.
_kernel = triton.jit(do_not_specialize=["count", "bags", "rows", "first", "skipped", "slots", "stride"])


@triton.jit
def _places(TILE: tl.constexpr) -> tl.tensor:
    return tl.program_id(0).to(tl.int64) * TILE + tl.arange(0, TILE)


@triton.jit
def _cells(starts: tl.tensor, live: tl.tensor, WIDTH: tl.constexpr, COLUMNS: tl.constexpr) -> tl.tensor:
    """The addresses of the numbers in rows that begin at `starts`, and which of them exist."""
    columns = tl.arange(0, COLUMNS)[None, :]
    return starts[:, None] + columns, live[:, None] & (columns < WIDTH)


@triton.jit
def _either(is_cached: tl.tensor, cached: tl.tensor, home: tl.tensor) -> tl.tensor:
    return tl.where(is_cached, cached.to(tl.int64), home.to(tl.int64)).to(cached.dtype)


@triton.jit
def _home(entry: tl.tensor, PART: tl.constexpr, cached: tl.tensor) -> tl.tensor:
    """The address of one part of a table, whose numbers have the type of those in `cached`."""
    return tl.load(entry + 1 + PART).to(cached.dtype)


@triton.jit
def _rounded(
    values: tl.tensor, key: tl.tensor, row: tl.tensor, DROPPED: tl.constexpr, COLUMNS: tl.constexpr
) -> tl.tensor:
    """float32 values that a 16-bit type holds exactly. rounding.py has the method."""
    bits = key.to(tl.uint64) + row.to(tl.uint64) * _ROW_STRIDE
    bits = (bits ^ (bits >> 30)) * _FIRST_MIX
    bits = (bits ^ (bits >> 27)) * _SECOND_MIX
    bits = (bits ^ (bits >> 31))[:, None]
    words = bits.to(tl.uint32) + tl.arange(0, COLUMNS).to(tl.uint32)[None, :] * (bits >> 32).to(tl.uint32)
    sizes = tl.abs(values)
    lift = tl.where((sizes < _FP16_NORMAL) & (DROPPED < 16), _FP16_NORMAL, 0.0)
    kept = ((sizes + lift).to(tl.uint32, bitcast=True) + (words >> (32 - DROPPED))) >> DROPPED << DROPPED
    sizes = kept.to(tl.float32, bitcast=True) - lift
    return tl.where(values == values, tl.where(values < 0, -sizes, sizes), values)


@_kernel
def pool_kernel(
    out: tl.tensor, ids: tl.tensor, offsets: tl.tensor, weight: tl.tensor, cached: tl.tensor, tenants: tl.tensor,
    fault: tl.tensor, count: tl.tensor, bags: tl.tensor, rows: tl.tensor, first: tl.tensor, skipped: tl.tensor,
    slots: tl.tensor,
    HAS_OFFSETS: tl.constexpr, WIDTH: tl.constexpr, COLUMNS: tl.constexpr, TILE: tl.constexpr,
) -> None:  # fmt: skip
    bag = _places(TILE)
    is_bag, same = bag < bags, tl.zeros((TILE,), tl.int64)
    place, stop = bag, bag + 1
    if HAS_OFFSETS:
        place = tl.load(offsets + bag, is_bag, 0)
        stop = tl.where(bag + 1 < bags, tl.load(offsets + bag + 1, bag + 1 < bags, 0), count)
    is_sound = (place >= 0) & (place <= stop) & (stop <= count) & ((bag > 0) | (place == 0))
    tl.store(fault + same, same + _BAD_OFFSETS, is_bag & ~is_sound)
    stop = tl.where(is_bag & is_sound, stop, place)
    total = tl.zeros((TILE, COLUMNS), tl.float32)
    while tl.max(stop - place) > 0:
        row = tl.load(ids + place, place < stop, 0)
        counts = (place < stop) & ((row != skipped) | (row < 0))
        is_inside = (row >= 0) & (row < rows)
        tl.store(fault + same, same + _BAD_ID, counts & ~is_inside)
        tl.store(fault + same + 1, row, counts & ~is_inside)
        key = tl.where(is_inside, row, 0) + first
        slot = key % slots
        start = _either(tl.load(tenants + slot) == key, cached + slot * WIDTH, weight + (key - first) * WIDTH)
        cells, exist = _cells(start, counts & is_inside, WIDTH, COLUMNS)
        total += tl.load(cells, exist, 0.0).to(tl.float32)
        place += 1
    cells, exist = _cells(out + bag * WIDTH, is_bag, WIDTH, COLUMNS)
    tl.store(cells, total, exist)


@_kernel
def add_kernel(
    sums: tl.tensor, grads: tl.tensor, sources: tl.tensor, before: tl.tensor, left: tl.tensor, count: tl.tensor,
    stride: tl.tensor,
    IS_LEAF: tl.constexpr, WIDTH: tl.constexpr, COLUMNS: tl.constexpr, TILE: tl.constexpr,
) -> None:  # fmt: skip
    """One level of the tree. The lowest adds gradients, and the others add its sums, leaving zeros in their places."""
    place = _places(TILE)
    is_place, reach = place < count, stride.to(tl.int64) * _FAN_IN
    is_node = is_place & (tl.load(before + place, is_place, 0) % reach == 0)
    length = tl.minimum(tl.load(left + place, is_node, 0), reach)
    if not IS_LEAF:
        length = tl.where(length > stride, length, 0)
    source, stop = place, place + length
    total = tl.zeros((TILE, COLUMNS), tl.float32)
    while tl.max(stop - source) > 0:
        if IS_LEAF:
            bag = tl.load(sources + source, source < stop, 0)
            cells, exist = _cells(grads + bag * WIDTH, source < stop, WIDTH, COLUMNS)
            total += tl.load(cells, exist, 0.0)
        else:
            cells, exist = _cells(sums + source * WIDTH, source < stop, WIDTH, COLUMNS)
            total += tl.load(cells, exist, 0.0)
            tl.debug_barrier()  # a number may be written by another thread than read it
            tl.store(cells, 0.0, exist & (source > place)[:, None])
        source += stride
    cells, exist = _cells(sums + place * WIDTH, is_place if IS_LEAF else length > 0, WIDTH, COLUMNS)
    tl.store(cells, total, exist)


@_kernel
def update_kernel(
    keys: tl.tensor, owners: tl.tensor, directory: tl.tensor, sums: tl.tensor, rates: tl.tensor, scale: tl.tensor,
    step_keys: tl.tensor, tenants: tl.tensor, weight: tl.tensor, one: tl.tensor, other: tl.tensor, count: tl.tensor,
    slots: tl.tensor,
    RULE: tl.constexpr, EPS: tl.constexpr, DROPPED: tl.constexpr, WIDTH: tl.constexpr, COLUMNS: tl.constexpr,
    TILE: tl.constexpr,
) -> None:  # fmt: skip
    """`weight`, and `one` and `other` of the state, are the cache's. Rows have DROPPED bits less than float32."""
    place = _places(TILE)
    key = tl.load(keys + place, place < count, -1)
    live = key >= 0
    owner = tl.load(owners + place, live, 0)
    entry, key = directory + 4 * owner, tl.maximum(key, 0)
    row, slot = key - tl.load(entry), key % slots
    is_cached = tl.load(tenants + slot) == key
    cells, exist = _cells(sums + place * WIDTH, live, WIDTH, COLUMNS)
    grad = tl.load(cells, exist, 0.0) * tl.load(scale)

    change = grad
    if RULE == "rowwise_adagrad":
        cell = _either(is_cached, one + slot, _home(entry, 1, one) + row)
        total = tl.load(cell, live, 0.0) + tl.sum(grad * grad, 1) / WIDTH
        change = tl.div_rn(grad, tl.sqrt_rn(total)[:, None] + EPS)
    elif RULE != "sgd":
        start = _either(is_cached, one + slot * WIDTH, _home(entry, 1, one) + row * WIDTH)
        firsts, _ = _cells(start, live, WIDTH, COLUMNS)
        moment = tl.load(firsts, exist, 0.0)
        if RULE == "adagrad":
            moment += grad * grad
            change = tl.div_rn(grad, tl.sqrt_rn(moment) + EPS)
        else:
            start = _either(is_cached, other + slot * WIDTH, _home(entry, 2, other) + row * WIDTH)
            seconds, _ = _cells(start, live, WIDTH, COLUMNS)
            squares = tl.load(seconds, exist, 0.0)
            moment += (grad - moment) * _FIRST_DECAY
            squares += (grad * grad - squares) * _SECOND_DECAY
            change = tl.div_rn(moment, tl.sqrt_rn(squares) + EPS)
    start = _either(is_cached, weight + slot * WIDTH, _home(entry, 0, weight) + row * WIDTH)
    cells, _ = _cells(start, live, WIDTH, COLUMNS)
    values = tl.load(cells, exist, 0.0).to(tl.float32) - tl.load(rates + owner)[:, None] * change
    if DROPPED:
        values = _rounded(values, tl.load(step_keys + owner), row, DROPPED, COLUMNS)

    tl.debug_barrier()  # several threads may read one number, and all must have before any writes it
    tl.store(cells, values, exist)
    if RULE == "rowwise_adagrad":
        tl.store(cell, total, live)
    elif RULE != "sgd":
        tl.store(firsts, moment, exist)
        if RULE == "adam":
            tl.store(seconds, squares, exist)


@_kernel
def move_kernel(
    keys: tl.tensor, owners: tl.tensor, directory: tl.tensor, cached: tl.tensor, count: tl.tensor, slots: tl.tensor,
    PART: tl.constexpr, INTO_CACHE: tl.constexpr, WIDTH: tl.constexpr, COLUMNS: tl.constexpr, TILE: tl.constexpr,
) -> None:  # fmt: skip
    place = _places(TILE)
    key = tl.load(keys + place, place < count, -1)
    live = key >= 0
    entry, key = directory + 4 * tl.load(owners + place, live, 0), tl.maximum(key, 0)
    has_part = tl.load(entry + 1 + PART) != 0  # a frozen table has no state yet
    start = _home(entry, PART, cached) + (key - tl.load(entry)) * WIDTH
    at_home, has_home = _cells(start, live & has_part, WIDTH, COLUMNS)
    in_cache, exist = _cells(cached + key % slots * WIDTH, live, WIDTH, COLUMNS)
    if INTO_CACHE:
        tl.store(in_cache, tl.load(at_home, has_home, 0.0), exist)
    else:
        tl.store(at_home, tl.load(in_cache, exist, 0.0), has_home)


def tiling(width: int) -> dict[str, int]:
    columns = triton.next_power_of_2(width)
    return {"WIDTH": width, "COLUMNS": columns, "TILE": max(1, min(128, _TILE_NUMBERS // columns))}


def _launch(kernel: Any, places: int, width: int, *arguments: Any) -> None:
    if not places:
        return
    if arguments[0].device.type == "sim":
        arguments = tuple(simulator().for_interpreter(each) if isinstance(each, Tensor) else each for each in arguments)
    shape = tiling(width)
    kernel[(triton.cdiv(places, shape["TILE"]),)](*arguments, **shape, enable_fp_fusion=False)


def pool(group: Group, table: Table, lookup: Lookup) -> Tensor:
    out = torch.empty(lookup.bags, group.width, dtype=torch.float32, device=group.device)
    ids, offsets, cache = lookup.ids, lookup.offsets, group.cache
    arrays = out, ids, ids if offsets is None else offsets, table.weight, cache.parts["weight"], cache.keys
    numbers = len(ids), lookup.bags, len(table.own), group.first[table], lookup.skipped, cache.slots
    _launch(pool_kernel, lookup.bags, group.width, *arrays, group.fault_of[table], *numbers, offsets is not None)
    return out


def add_up(runs: Runs, grads: Tensor) -> Tensor:
    count, width = len(runs.keys), grads.shape[1]
    sums = grads.new_empty(count, width)
    for stride in strides(runs):
        _launch(add_kernel, count, width, sums, grads, runs.bags, runs.before, runs.left, count, stride, stride == 1)
    return sums


def update(group: Group, keys: Tensor, sums: Tensor, rates: Tensor, scale: Tensor) -> None:
    cache, rule, dropped = group.cache, group.rule, rounding.DROPPED_BITS.get(group.dtype, 0)
    step_keys = group.step_keys() if dropped else keys  # float32 rows ignore them
    arrays = keys, group.owners(keys), group.directory(), sums, rates, scale, step_keys, cache.keys
    parts = [*cache.parts.values(), sums, sums][:3]  # a rule with less state ignores the rest
    constants = rule, rules.EPS[rule], dropped
    _launch(update_kernel, len(keys), group.width, *arrays, *parts, len(keys), cache.slots, *constants)


def move(group: Group, keys: Tensor, into_cache: bool) -> None:
    arrays, cache = (keys, group.owners(keys), group.directory()), group.cache
    for part, cached in enumerate(cache.parts.values()):
        width = cached.numel() // cache.slots
        _launch(move_kernel, len(keys), width, *arrays, cached, len(keys), cache.slots, part, into_cache)


def try_out(device: torch.device) -> None:
    """Raises if Triton cannot run here, as on a machine without a C compiler."""
    none, sums = torch.zeros(1, dtype=torch.int64, device=device), torch.empty(1, dtype=torch.float32, device=device)
    _launch(add_kernel, 1, 1, sums, sums, none, none, none, 1, 1, True)
