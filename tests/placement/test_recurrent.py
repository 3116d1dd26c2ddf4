"""RNNs on a card, where cuDNN has a dropout state of its own and no backward pass in eval mode."""

import pytest
import torch
from models import seeded, vectors
from support import SGD, close, like_plain, on_cpu
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence

import trainkit

MSE = "task.loss=torch.nn.MSELoss"
RNNS = {
    "lstm": lambda: nn.LSTM(1, 4, 3, batch_first=True, dropout=0.5),
    "projected lstm": lambda: nn.LSTM(1, 5, 2, batch_first=True, dropout=0.5, bidirectional=True, proj_size=2),
    "gru": lambda: nn.GRU(1, 4, 2, bias=False, dropout=0.5),
    "rnn": lambda: nn.RNN(1, 2, 2, "relu", batch_first=True, dropout=0.5, bidirectional=True),
}


class Reader(nn.Module):
    def __init__(self, kind="lstm", is_packed=False):
        super().__init__()
        self.first, self.rnn, self.last, self.is_packed = nn.Linear(4, 4), RNNS[kind](), nn.Linear(4, 1), is_packed

    def forward(self, x):
        steps = self.first(x)[..., None]
        if self.is_packed:
            steps = pack_padded_sequence(steps, torch.arange(len(x)) % 4 + 1, batch_first=True, enforce_sorted=False)
        elif not self.rnn.batch_first:
            steps = steps.transpose(0, 1)
        outputs, state = self.rnn(steps)
        hidden = state[0] if isinstance(state, tuple) else state
        return self.last(outputs.data.sum((0, 1) if not self.is_packed else 0) / 32) + hidden.mean((0, 2))[:, None]


def test_a_cards_generator_does_not_restore_an_rnns_dropout(cards):
    rnn, x, runtime = (
        RNNS["lstm"]().to(cards[0]),
        torch.ones(8, 4, 1, device=cards[0]),
        torch.get_device_module(cards[0]),
    )
    rnn(x)
    state, first = runtime.get_rng_state(cards[0]), rnn(x)[0]
    runtime.set_rng_state(state, cards[0])
    assert not torch.equal(rnn(x)[0], first)


def test_a_card_refuses_the_backward_pass_of_an_rnn_in_eval_mode(cards):
    output, _ = RNNS["lstm"]().to(cards[0]).eval()(torch.ones(8, 4, 1, device=cards[0]))
    with pytest.raises(RuntimeError, match="only be called in training mode"):
        output.sum().backward()


@pytest.mark.parametrize("is_packed", [False, True])
@pytest.mark.parametrize("kind", RNNS)
def test_layer_by_layer_is_the_cpus_rnn(kind, is_packed):
    """Cards that are not strict draw the CPU's random numbers."""
    on_host, on_card = seeded(Reader, kind, is_packed), seeded(Reader, kind, is_packed)
    trainkit.run(*SGD, MSE, "placement=cpu", model=on_host, train=vectors(16))
    trainkit.run(*SGD, MSE, "placement=sim:0", "simulate.strict=false", model=on_card, train=vectors(16))
    close(on_cpu(on_card), on_cpu(on_host))


@pytest.mark.parametrize("recomputed", ["0", "0.rnn"])
def test_a_recomputation_draws_the_same_dropout(cards, recomputed):
    stored, again = (nn.Sequential(seeded(Reader)) for _ in range(2))
    trainkit.run(*SGD, MSE, f"placement={cards[0]}", model=stored, train=vectors())
    trainkit.run(
        *SGD, MSE, f"placement={cards[0]}", f"trainer.recompute=['{recomputed}']", model=again, train=vectors()
    )
    close(on_cpu(again), on_cpu(stored), 0)


def test_a_resumed_run_draws_the_same_dropout(cards):
    words, whole, resumed = (*SGD, MSE, f"placement={cards[0]}"), seeded(Reader), seeded(Reader)
    trainkit.run(*words, model=whole, train=vectors())
    stopped = trainkit.run(*words, "trainer.max_steps=1", model=seeded(Reader), train=vectors())
    trainkit.run(*words, f"checkpoint.load={stopped['folder']}", model=resumed, train=vectors())
    close(on_cpu(resumed), on_cpu(whole), 0)


def test_gradients_pass_through_an_rnn_in_eval_mode(cards):
    like_plain(lambda: Reader().eval(), vectors(), f"placement={cards[0]}", "trainer.eval=[rnn]")


@pytest.mark.slow
def test_an_rnn_inside_a_compiled_module():
    words = "placement=sim:0", "trainer.eval=['0.rnn']", "trainer.compile=['0']"
    like_plain(lambda: nn.Sequential(Reader().eval()), vectors(), *words)
