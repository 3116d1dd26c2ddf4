"""A random generator for each card under strict simulation. Otherwise cards draw from the CPU's."""

import contextlib
import threading
from collections.abc import Iterator

import torch

from trainkit.sim.counters import counters

_lock = threading.RLock()
_own: dict[int, torch.Generator] = {}
_rnn_states: dict[int, torch.Generator] = {}  # as cuDNN has
_UNLIKE_THE_CPU = 0x5DEECE66D  # a card's numbers differ from the CPU's for the same seed


def of(card: int) -> torch.Generator:
    if not counters.strict:
        return torch.default_generator
    if card not in _own:
        _own[card] = torch.Generator().manual_seed(torch.initial_seed() ^ _UNLIKE_THE_CPU)
    return _own[card]


def seed_all(seed: int) -> None:
    for card in range(counters.count) if counters.strict else ():
        of(card).manual_seed(seed ^ _UNLIKE_THE_CPU)
    _rnn_states.clear()


def set_state(card: int, state: torch.Tensor) -> None:
    of(card).set_state(state)
    _rnn_states.pop(card, None)


@contextlib.contextmanager
def rnn_state_of(card: int) -> Iterator[None]:
    """Draw from the card's RNN state. That is seeded from its generator once, and again after the generator is set."""
    with _lock:
        generator = of(card)
        if card not in _rnn_states:
            _rnn_states[card] = torch.Generator().manual_seed(int(torch.randint(2**62, (), generator=generator)))
        _own[card] = _rnn_states[card]
        try:
            yield
        finally:
            _own[card] = generator


@contextlib.contextmanager
def drawing_on(card: int) -> Iterator[None]:
    """Lend the card's state to the CPU's generator, from which the CPU kernels draw."""
    with _lock:
        host_state = torch.get_rng_state()
        torch.set_rng_state(of(card).get_state())
        try:
            yield
        finally:
            of(card).set_state(torch.get_rng_state())
            torch.set_rng_state(host_state)
