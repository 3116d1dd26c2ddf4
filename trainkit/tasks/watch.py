"""Finding what a loss is a mean over, by following the single numbers that a forward pass computes.

The autograd graph shows the same operators, but it keeps none of their values, and validation has no graph.
"""

import functools
import weakref
from collections import deque
from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from trainkit.base.nested import tensors
from trainkit.internals import pytorch
from trainkit.tasks import stock_losses
from trainkit.tasks.calls import axes, site
from trainkit.tasks.mixing import Mixing
from trainkit.tasks.terms import SUMS, Kind, Number, Site, Term, Terms
from trainkit.tasks.vectors import ColumnSums, Means, Ratios, Stack

T = TypeVar("T")
_COPIES = {
    *("to", "cpu", "cuda", "type", "type_as", "float", "double", "half", "bfloat16", "long", "int", "as_tensor"),
    *("clone", "contiguous", "pin_memory", "requires_grad", "nan_to_num", "detach", "get", "as_subclass", "pos"),
    *("view", "view_as", "reshape", "squeeze", "unsqueeze", "flatten", "expand", "getitem"),
}
_ARITHMETIC = {"add": "add", "sub": "sub", "subtract": "sub", "mul": "mul", "multiply": "mul"}
_ARITHMETIC |= dict.fromkeys(("div", "divide", "truediv", "true_divide"), "div")
_FLOORS = {"clamp", "clamp_min", "clip", "max", "maximum"}  # that keep a count from being 0
_FUNCTIONS = {"sqrt", "rsqrt", "exp", "log", "log2", "log10", "log1p", "pow", "square", "abs", "reciprocal", *_FLOORS}
_REDUCTIONS: dict[str, Kind] = {
    **dict.fromkeys(("sum", "nansum", "count_nonzero"), "bare sum"),
    **dict.fromkeys(("mean", "nanmean"), "mean"),
    **dict.fromkeys(("max", "amax"), "max"),
    **dict.fromkeys(("min", "amin"), "min"),
}
_MAKE_VECTORS = {"stack", "sum", "mean", "eye"}  # whose results are followed even if they are several numbers


_MOST_COLUMNS = 1024
_OF_WEIGHTS = object()  # a tensor that is computed from the model's weights alone


class LossWatch(TorchFunctionMode):
    def __init__(self, model: nn.Module, rows: int, mixing: Mixing | None = None) -> None:
        super().__init__()
        self._model, self._rows, self._mixing = model, rows, mixing
        self._last_sums: deque[Tensor] = deque(maxlen=2)
        self._known: dict[int, tuple[weakref.ref[Tensor], Any]] = {}
        self._items: dict[int, tuple[float, Terms]] = {}  # floats that were read from tensors, by their id

    def run(self, function: Callable[..., T], *arguments: Any) -> T:
        with self:
            return function(*arguments)

    def terms(self, number: Number) -> Terms:
        """The terms that add up to a number which was computed within `run`."""
        if not isinstance(number, Tensor):
            return (Term("constant", number),) if number else ()
        found = self._recall(number)
        is_seen = type(found) is tuple
        if number.grad_fn and (not is_seen or all(each.kind == "constant" and each.is_sealed for each in found)):
            return (Term("unknown", number.clone(), Site(f"the result of {number.grad_fn.name()}")),)
        return found if is_seen else (Term("constant", number.clone()),)

    def loss_terms(self, loss: Tensor) -> Terms:
        """Its terms, and one more if the rows affected each other on the way."""
        origin = self._mixing and self._mixing.origin_of(loss)
        return (*self.terms(loss), Term("coupling", 0.0, origin)) if origin else self.terms(loss)

    def terms_behind(self, number: Number) -> Terms:
        """As `terms`, but a float from `item()` has those of its tensor."""
        return self._items[id(number)][1] if id(number) in self._items else self.terms(number)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = pytorch.all_keywords(func, kwargs)
        if torch.compiler.is_compiling():
            return func(*args, **kwargs)
        name = getattr(func, "__name__", "")
        if _is_in_place(name) and args and _is_single(args[0]) and self._recall(args[0]) is None:
            self._remember(args[0], self.terms(args[0]))
        elif name == "register_hook" and type(found := self._recall(args[0])) is tuple:  # which must not be bypassed
            self._remember(args[0], tuple(each._replace(is_sealed=True) for each in found))
        result = func(*args, **kwargs)
        if self._mixing and pytorch.is_plain_autograd():
            self._mixing.follow(name, args, kwargs, result, self._is_constant)
        if isinstance(result, Tensor):
            if result.numel() == 1:
                if result.dtype != torch.bool and pytorch.is_plain_autograd():
                    self._remember(result, self._single(name, args, kwargs, result))
            elif name in _MAKE_VECTORS or any(map(self._may_be_weights, args[:2])):
                self._remember(result, self._several(name, args, kwargs))
        elif type(result) is float and name in ("item", "__float__"):
            self._items[id(result)] = result, self.terms(args[0])
        return result

    def _remember(self, tensor: Tensor, what: Any) -> None:
        if what is None:
            self._known.pop(id(tensor), None)
        else:
            self._known[id(tensor)] = weakref.ref(tensor), what

    def _recall(self, tensor: Tensor) -> Any:
        reference, what = self._known.get(id(tensor), (None, None))
        return what if reference and reference() is tensor else None

    def _may_be_weights(self, argument: Any) -> bool:
        return (
            type(argument) is nn.Parameter
            or id(argument) in self._known
            or (type(argument) is list and bool(argument) and id(argument[0]) in self._known)
        )

    @functools.cached_property
    def _buffers(self) -> set[int]:
        return set(map(id, self._model.buffers()))

    def _is_constant(self, tensor: Tensor) -> bool:
        found = self._recall(tensor)
        if type(found) is tuple:
            return all(each.kind == "constant" for each in found)
        if found is _OF_WEIGHTS or isinstance(tensor, nn.Parameter) or id(tensor) in self._buffers:
            return True
        return not tensor.dim() and not tensor.grad_fn

    def _are_constant(self, args: Any, kwargs: dict[str, Any]) -> bool:
        if args and isinstance(args[0], Tensor) and not self._is_constant(args[0]):  # the usual case, and quick
            return False
        return all(map(self._is_constant, tensors((args, kwargs))))

    def _several(self, name: str, args: Any, kwargs: dict[str, Any]) -> Any:
        if self._are_constant(args, kwargs):
            return _OF_WEIGHTS
        if (
            name == "stack"
            and args
            and all(type(self._recall(each)) is tuple or _is_single(each, 0) for each in args[0])
        ):
            return Stack(list(map(self.terms, args[0])))
        if name == "mean" and args and axes(args, kwargs) == [0]:
            return Means(len(args[0]))
        return None if torch.is_grad_enabled() or not args else self._of_columns(name.strip("_"), args, kwargs)

    def _of_columns(self, name: str, args: Any, kwargs: dict[str, Any]) -> Any:
        """A score may have a count for each column, as `(errors * mask).sum(0) / mask.sum(0)` does."""
        if name == "sum":
            shape = args[0].shape
            has_rows_first = axes(args, kwargs) == [0] and shape[0] == self._rows and shape[1] != self._rows
            return ColumnSums(args[0].sum(0)) if has_rows_first and shape[1:].numel() <= _MOST_COLUMNS else None
        found = [self._recall(each) for each in tensors((args, kwargs))]
        if not found or not all(isinstance(each, ColumnSums) for each in found):
            return None
        if len(found) == 2 and _ARITHMETIC.get(name) == "div":
            return Ratios(found[1].values, site(name))
        return found[0] if len(found) == 1 and name in (*_COPIES, *_FLOORS, "add") and name != "getitem" else None

    def _single(self, full_name: str, args: Any, kwargs: dict[str, Any], result: Tensor) -> Terms:
        name = full_name.strip("_")
        if name.startswith("new_") or name.endswith("_like") or self._are_constant(args, kwargs):
            terms: Terms | None = (Term("constant", result.clone()),)
        elif name in stock_losses.COUNTS:
            terms = _stock_loss(name, args, kwargs, result)
        elif name in _REDUCTIONS and args and not tensors((args[1:], kwargs)):
            terms = self._reduction(name, args, kwargs, result)
        else:
            terms = self._of_single_numbers(name, args, kwargs, result)
        if terms is None:
            terms = (Term("unknown", result.clone(), site(name)),)
        if name in ("detach", "get") and not result.requires_grad:
            terms = tuple(
                each._replace(value=_detached(each.value), factors=tuple(map(_detached, each.factors)))
                for each in terms
            )
        return terms if torch.is_grad_enabled() else tuple(each._replace(is_sealed=True) for each in terms)

    def _reduction(self, name: str, args: Any, kwargs: dict[str, Any], result: Tensor) -> Terms | None:
        whole, found = args[0], self._recall(args[0])
        kind = _REDUCTIONS[name]
        if isinstance(found, Stack):
            if name not in ("sum", "mean"):
                return None
            terms = tuple(term for item in found.items for term in item)
            return _divided(terms, len(found.items)) if name == "mean" else terms
        if type(found) is tuple and any(each.kind in ("mean", *SUMS) for each in found):
            return found
        if result.dim() and 0 not in (axes(args, kwargs) or [0]):  # a number for each row, of which there is one
            return None
        if isinstance(found, Means | Ratios) and name not in ("sum", "mean"):
            return None
        if isinstance(found, Ratios):
            return _divided(found.terms(whole), whole.numel() if name == "mean" else 1)
        count = (~whole.isnan()).sum() if name == "nanmean" else whole.numel() if name == "mean" else 1
        if isinstance(found, Means):
            kind, count = "mean", count * found.over
        value = result.clone()
        if kind == "bare sum":
            self._last_sums.append(value)
        return (Term(kind, value, site(name), count),)

    def _of_single_numbers(self, name: str, args: Any, kwargs: dict[str, Any], result: Tensor) -> Terms | None:
        if name == "stack" and args:
            name, args = "view", args[0]
        elif name == "copy":
            name, args = "view", args[1:]
        if not args or not (_is_single(args[0]) or isinstance(args[0], int | float)):
            return None
        if name in _COPIES:
            return self.terms(args[0])
        operator = _ARITHMETIC.get(name) or (_ARITHMETIC.get(name[1:]) if name[0] in "ri" else None)
        if operator and len(args) == 2 and not kwargs:
            left, right = map(self.terms, args[::-1] if name[0] == "r" else args)
            if (terms := self._arithmetic(operator, left, right)) is not None:
                return terms
            return (Term("function", result.clone(), site(operator), inner=(left, right)),)
        if name in _FUNCTIONS and (name in _FLOORS or not tensors((args[1:], kwargs))):
            kind: Kind = "unknown" if tensors((args[1:], kwargs)) else "function"
            arguments = (args[1:], kwargs) if kind == "function" else ((), {})
            return (Term(kind, result.clone(), site(name), inner=(self.terms(args[0]),), arguments=arguments),)
        return None

    def _arithmetic(self, operator: str, lefts: Terms, rights: Terms) -> Terms | None:
        if operator in ("add", "sub"):
            return lefts + (rights if operator == "add" else _multiplied(rights, -1))
        if operator == "div" and _kinds(lefts) == {"constant"} != _kinds(rights):
            inverse = Term("function", 1 / _total(rights), site("reciprocal"), inner=(rights,))
            return _multiplied((inverse,), _total(lefts))
        if operator == "div":
            return self._quotient(lefts, rights, _total(rights))
        for above, below in (lefts, rights), (rights, lefts):
            if [each.site.operator for each in below] == ["reciprocal"] and _kinds(above) - {"constant"}:
                quotient = self._quotient(above, below[0].inner[0], _total(below[0].inner[0]))
                return quotient and _multiplied(quotient, below[0]._replace(value=1.0).amount())
        if _kinds(rights) <= {"constant"}:
            return _multiplied(lefts, _total(rights))
        return _multiplied(rights, _total(lefts)) if _kinds(lefts) <= {"constant"} else None

    def _quotient(self, above: Terms, below: Terms, divisor: Number) -> Terms | None:
        """A sum over a count is a mean. So is a mean over a share, as in `(losses * mask).mean() / mask.mean()`."""
        is_number = _kinds(below) <= {"constant"}
        if isinstance(divisor, Tensor) and divisor.requires_grad:
            return _divided(above, divisor) if is_number else None
        is_floored = len(below) == 1 and below[0].site.operator in _FLOORS and bool(below[0].inner)
        counted = below[0].inner[0] if is_floored else below
        kinds, terms = _kinds(counted) - {"constant"}, []
        for term in above:
            is_over_count = term.kind in SUMS and kinds <= set(SUMS)
            if is_over_count or (term.kind == "mean" and kinds == {"mean"}) or (term.counting_divisors and is_number):
                count: Any = _total(counted) if is_floored else divisor
                if is_over_count and not isinstance(count, Tensor) and count == 1:
                    count = self._count_behind_one(term.value)
                divisors = *term.counting_divisors, divisor
                terms.append(term._replace(kind="mean", over=term.over * abs(count), counting_divisors=divisors))
            elif is_number:
                terms += _divided((term,), divisor)
            else:
                return None
        return tuple(terms)

    def _count_behind_one(self, summed: Any) -> Number:
        """A divisor of 1 may be Python's `max(mask.sum(), 1)`. It is, if both that sum and the dividend are 0."""
        others = [each for each in self._last_sums if each is not summed and not each.requires_grad]
        if not others or not (self._rows > 1 or summed.requires_grad):
            return 1
        return ((summed != 0) | (others[-1].to(summed.device) != 0)).long()


def _stock_loss(name: str, args: Any, options: dict[str, Any], result: Tensor) -> Terms | None:
    is_legacy = options.get("size_average") is not None or options.get("reduce") is not None
    if is_legacy or options.get("reduction", "none") == "none":
        return None
    if options["reduction"] == "sum":
        return (Term("sum", result.clone(), site(name)),)
    return (Term("mean", result.clone(), site(name), stock_losses.COUNTS[name](args, options)),)


def _multiplied(terms: Terms, factor: Number) -> Terms:
    return tuple(each._replace(factors=(*each.factors, factor)) for each in terms)


def _divided(terms: Terms, divisor: Number) -> Terms:
    return tuple(each._replace(divisors=(*each.divisors, divisor)) for each in terms)


def _total(terms: Terms) -> Number:
    """A recomputed forward pass is not watched, so what is computed here must save no tensor for the backward pass."""
    if len(terms) == 1 and not (terms[0].factors or terms[0].divisors or terms[0].counting_divisors):
        return terms[0].value
    with torch.autograd.graph.saved_tensors_hooks(lambda each: each, lambda each: each):
        return sum(each.amount() for each in terms)


def _kinds(terms: Terms) -> set[Kind]:
    return {each.kind for each in terms}


def _detached(number: Number) -> Number:
    return number.detach() if isinstance(number, Tensor) else number


def _is_single(value: Any, dimensions: int | None = None) -> bool:
    return isinstance(value, Tensor) and value.numel() == 1 and dimensions in (None, value.dim())


@functools.cache
def _is_in_place(name: str) -> bool:
    return name.startswith("__i") or (name.endswith("_") and not name.endswith("__"))
