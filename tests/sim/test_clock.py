"""Simulated time, against schedules worked out by hand.

At these rates, a product of two of the matrices takes 2 s, a copy of one takes 0.5 s, and memory costs nothing.
"""

from dataclasses import replace

import pytest
import torch
from models import vectors
from support import SGD, refusal
from torch import nn

import trainkit
from trainkit import sim
from trainkit.base import mapped
from trainkit.config.schema import RatesConfig

RATES = RatesConfig(flops=1000, memory=1e30, link=800, launch=0)


@pytest.fixture
def matrices(counters):
    """One of 10 by 10 on each card."""
    made = [torch.ones(10, 10, device=f"sim:{card}") for card in range(2)]
    sim.clock.reset(RATES)
    return made


def times():
    """When the host is free, and when all work is done."""
    return pytest.approx((sim.clock.host, sim.clock.end()), abs=1e-9)


def test_the_host_runs_ahead_of_a_card(matrices):
    first, _ = matrices
    first @ first @ first
    assert times() == (0, 4)


def test_cards_work_side_by_side(matrices):
    for matrix in matrices:
        matrix @ matrix
    assert times() == (0, 2)


def test_an_operator_takes_the_longer_of_its_arithmetic_and_its_bytes(matrices):
    sim.clock.reset(replace(RATES, memory=400))
    matrices[0] @ matrices[0]  # reads two matrices and writes one
    assert times() == (0, 3)


def test_views_and_allocations_are_free(matrices):
    sim.clock.reset(replace(RATES, memory=400, launch=1))
    torch.empty_like(matrices[0].t()[2:].unsqueeze(0))
    assert times() == (0, 0)


def test_slow_launches_starve_a_card(matrices):
    sim.clock.reset(replace(RATES, launch=3))
    matrices[0] @ matrices[0] @ matrices[0]
    assert times() == (6, 8)


def test_reading_a_value_waits_for_that_card_alone(matrices):
    first, second = matrices
    second @ second @ second
    (first @ first)[0, 0].item()
    assert times() == (2, 4)


@pytest.mark.parametrize("non_blocking", [False, True])
def test_a_copy_from_pageable_memory_waits_for_the_card(matrices, non_blocking):
    matrices[0] @ matrices[0]
    torch.ones(10, 10).to("sim:0", non_blocking=non_blocking)
    assert times() == (2.5, 2.5)


def test_a_copy_from_pinned_memory_does_not(matrices):
    matrices[0] @ matrices[0]
    torch.ones(10, 10).pin_memory().to("sim:0", non_blocking=True)
    assert times() == (0, 2.5)


def test_a_copy_between_cards_fences_both(matrices):
    first, second = matrices
    second @ second
    first.to("sim:1")  # from 2 to 2.5
    first @ first
    assert times() == (0, 4.5)


def test_a_copy_on_side_streams_overlaps_with_work(matrices):
    first, second = matrices
    sending, receiving = torch.sim.Stream(0), torch.sim.Stream(1)
    product = first @ first
    sending.wait_stream(torch.sim.current_stream(0))
    with torch.sim.stream(sending), torch.sim.stream(receiving):
        sent = product.to("sim:1")  # from 2 to 2.5
    first @ first  # from 2 to 4
    torch.sim.current_stream(1).wait_stream(receiving)
    sent @ second  # from 2.5 to 4.5
    torch.sim.synchronize(0)
    assert times() == (4, 4.5)


def test_streams_share_a_link(matrices):
    on_host = mapped.zeros([10, 10], torch.float32, matrices[0].device)
    for _ in range(2):
        with torch.sim.stream(torch.sim.Stream(0)):
            on_host.clone()
    assert times() == (0, 1)


def test_a_full_queue_holds_the_host(matrices):
    for _ in range(1024 + 3):
        matrices[0] @ matrices[0]
    assert times() == (6, 2054)


def test_a_run_reports_its_steps_and_not_its_validation():
    """A step of 8 rows has two products of 2 * 8 * 4 operations: the output, and the weight's gradient."""
    rates = "simulate.rates={flops:64,memory:1e30,link:1e30,launch:0}"
    words = *SGD, "task.loss=torch.nn.MSELoss", "simulate.devices=1", rates
    run = trainkit.run(*words, model=nn.Linear(4, 1), train=vectors(24), val=vectors(8))
    assert run["simulated_seconds"] == pytest.approx(3 * 2)


def test_rates_need_simulated_cards():
    assert "simulate.devices" in refusal("simulate.rates.flops=1e9", "placement=cpu", model=nn.Linear(4, 1))
