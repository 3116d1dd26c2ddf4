"""Training one toy under one layout, and judging the result."""

import contextlib
import copy
import functools
import io
import tempfile
import traceback
import warnings
from typing import NamedTuple

import transformers
from torch import nn

import trainkit
from zoo import layouts, toys

RESULTS = "equal", "batch norm", "refused", "wrong", "crashed"
_ROUNDING = 2e-3  # of the largest update
_TRAINING = (
    f"optimizer={{_target_:torch.optim.SGD,lr:{toys.LEARNING_RATE}}}",
    f"data.batch_size={toys.BATCH_SIZE}",
    "data.shuffle=false",
)


class Verdict(NamedTuple):
    result: str  # one of RESULTS; "batch norm" is a difference that any loop with micro-batches has
    detail: str = ""


@contextlib.contextmanager
def quiet():
    """Without the run's log, and without the warnings that toy sizes bring."""
    with contextlib.ExitStack() as stack:
        stack.callback(transformers.logging.set_verbosity, transformers.logging.get_verbosity())
        transformers.logging.set_verbosity(transformers.logging.CRITICAL)
        stack.enter_context(warnings.catch_warnings(action="ignore"))
        stack.enter_context(contextlib.redirect_stdout(io.StringIO()))
        stack.enter_context(contextlib.redirect_stderr(io.StringIO()))
        yield


def judge(toy, layout, in_two_processes=None):
    """`in_two_processes` runs a function in each of two ranks, for the layouts that need them."""
    train = functools.partial(_train, toy.model, toy.samples, layouts.LAYOUTS[layout](toy.model))
    try:
        outcome = in_two_processes(train) if layout in layouts.IN_TWO_PROCESSES else train()
    except Exception as error:
        where = traceback.extract_tb(error.__traceback__)[-1]
        return Verdict("crashed", f"{type(error).__name__}: {error} ({where.filename}:{where.lineno})")
    if isinstance(outcome, Verdict):
        return outcome
    gap = toy.gap(outcome)
    if gap < _ROUNDING:
        return Verdict("equal")
    has_batch_norm = any(isinstance(module, nn.BatchNorm1d | nn.BatchNorm2d) for module in toy.model.modules())
    result = "batch norm" if has_batch_norm and layout in layouts.IN_MICRO_BATCHES else "wrong"
    return Verdict(result, f"off by {gap:.2g} of the largest update")


def _train(model, samples, overrides):
    """Returns the trained parameters, or the refusal."""
    model = copy.deepcopy(model)
    with quiet(), tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        try:
            trainkit.run(f"hydra.run.dir={folder}", *_TRAINING, *overrides, model=model, train=samples)
        except trainkit.TrainkitError as error:
            if isinstance(error.__cause__, RuntimeError):  # an error in the middle of a step, in our words
                raise
            return Verdict("refused", str(error))
    return [parameter.detach().cpu() for parameter in model.parameters()]
