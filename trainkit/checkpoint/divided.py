"""The weights and state of sharded modules, as the shards that a checkpoint stores."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor

from trainkit.base.shards import Shard, StateRows, division_of, own_rows
from trainkit.checkpoint.codec import Reference


def split_off(
    weights: Mapping[str, Any], state: Mapping[str, Any]
) -> tuple[dict[str, Any], list[Shard], dict[str, Any]]:
    """Returns the weights with each shard's values in its place, the shards, and the state without their parts.

    The state's entry "state_rows" says, for each tensor that has left it, which part of which shard it now is.
    """
    parts: dict[str, dict[str, Tensor]] = {}
    moved: dict[str, list[str]] = {}

    def without_rows(value: Any, name: str) -> Any:
        if isinstance(value, StateRows):
            parts.setdefault(value.weight, {})[value.part] = value.values
            moved[name] = [value.weight, value.part]
            return Reference(name)
        return (
            {key: without_rows(each, f"{name}/{key}") for key, each in value.items()} if type(value) is dict else value
        )

    rest = {key: without_rows(each, key) for key, each in state.items()}
    shards, stored = {}, dict(weights)
    for name, weight in weights.items():
        if isinstance(weight, Tensor) and (division := division_of(own := own_rows(weight))):
            if division.name not in shards:
                count = len(own) if division.is_first_copy else 0  # so that each row is written once
                state_rows = {part: each[:count] for part, each in sorted(parts.get(division.name, {}).items())}
                values = own.detach()[:count]
                shards[division.name] = Shard(
                    division.name, division.shape, division.rows.start, values, state_rows, {}
                )
            stored[name] = shards[division.name].values
    return stored, list(shards.values()), rest | ({"state_rows": moved} if moved else {})
