"""The small exchanges between processes, through sockets and through gloo."""

import dataclasses
import os
import random
import time

import pytest

from trainkit import TrainkitError
from trainkit.parallel.group import lost_a_peer, process_group
from trainkit.parallel.seats import Seat

LENGTHS = [1, 2000, 2040, 3000, 3_000_000, 7]  # around the size of one round, and beyond a socket's buffer


def bytes_of(rank, length):
    return random.Random(f"{rank} {length}").randbytes(length)


@pytest.mark.parametrize("is_wired", [True, False])
def test_every_rank_gets_what_each_one_sent(ranks, is_wired):
    def work():
        with process_group(Seat.of_torchrun(), 60) as world:
            assert world.wires
            world = world if is_wired else dataclasses.replace(world, wires=None)
            for turn, length in enumerate(LENGTHS):
                time.sleep(0.01 * (turn % 3 == world.rank))
                world.exchange(bytes_of(world.rank, length), received := bytearray(3 * length))
                assert received == b"".join(bytes_of(rank, length) for rank in range(3))
                unequal = [bytes_of(rank, length // (1 + rank)) for rank in range(3)]
                assert world.gather(unequal[world.rank]) == unequal
            return world.columns(world.rank / 3, 2**53 - world.rank, world.rank == 1)

    assert ranks[3](work) == [[0, 1 / 3, 2 / 3], [2**53, 2**53 - 1, 2**53 - 2], [0, 1, 0]]


def test_ranks_at_different_exchanges_stop(two_ranks):
    def work():
        with process_group(Seat.of_torchrun(), 60) as world, pytest.raises(TrainkitError) as error:
            (world.gather if world.rank else world.sum)(1.0)
        return str(error.value)

    assert "different exchanges" in two_ranks(work)


def test_a_forked_child_does_not_reach_the_other_ranks(two_ranks):
    def work():
        with process_group(Seat.of_torchrun(), 60) as world:
            if not (child := os.fork()):
                try:
                    world.sum(100)
                except RuntimeError as error:
                    os._exit(7 * lost_a_peer(error))
                os._exit(0)
            return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]), world.sum(world.rank + 1)

    assert two_ranks(work) == (7, [3])
