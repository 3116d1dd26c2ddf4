"""Most of a tiny run's time goes to OmegaConf, and the tests make thousands. These shortcuts change no result."""

import copy
import functools

from omegaconf import base, grammar_parser


def _copy_metadata(self, memo):
    """Its fields are types and plain values, but for these two."""
    twin = object.__new__(type(self))
    cache = copy.deepcopy(self.resolver_cache, memo) if self.resolver_cache else copy.copy(self.resolver_cache)
    vars(twin).update(vars(self), flags=copy.copy(self.flags), resolver_cache=cache)
    return twin


base.Metadata.__deepcopy__ = _copy_metadata
base.parse = grammar_parser.parse = functools.cache(grammar_parser.parse)  # a tree is only ever read
