"""Two towers, trained with in-batch negatives and scored against the whole catalogue."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn


class TwoTowers(nn.Module):
    """The score of a pair is the dot product of `user_vectors` and `item_vectors`."""

    popularity: Tensor
    chosen: Tensor
    starts: Tensor

    def __init__(self, users: int, items: int, past_users: Tensor, past_items: Tensor, dim: int = 32) -> None:
        """The past is the training data. It is no part of the weights, so a new day's data replaces it."""
        super().__init__()
        self.users, self.items, self.item_bias = (
            nn.Embedding(users, dim),
            nn.Embedding(items, dim),
            nn.Embedding(items, 1),
        )
        counts = torch.bincount(past_users, minlength=users)
        self.register_buffer("popularity", torch.bincount(past_items, minlength=items).clamp(min=1).log(), False)
        self.register_buffer("chosen", past_items[past_users.argsort(stable=True)], False)
        self.register_buffer("starts", nn.functional.pad(counts.cumsum(0), (1, 0)), False)

    def forward(self, user: Tensor, item: Tensor) -> Tensor:
        return (self.user_vectors(user) * self.item_vectors(item)).sum(1)

    def user_vectors(self, user: Tensor) -> Tensor:
        return nn.functional.pad(self.users(user), (0, 1), value=1.0)

    def item_vectors(self, item: Tensor) -> Tensor:
        """The last number is the item's bias.

        Items are drawn as negatives in proportion to their count, so training learns scores less its logarithm.
        """
        bias = self.item_bias(item)
        return torch.cat(
            [self.items(item), bias if self.training else bias + self.popularity[item, None].to(bias)], dim=1
        )

    def ranks(self, user: Tensor, item: Tensor) -> Tensor:
        """Of each item among all that its user has not chosen before, from 1. It is infinite for an unknown id."""
        unseen_user, unseen_item = self.users.num_embeddings - 1, self.items.num_embeddings - 1
        scores = self.user_vectors(user) @ self.item_vectors(torch.arange(unseen_item + 1)).T
        own = scores.gather(1, item[:, None])
        counts = self.starts[user + 1] - self.starts[user]
        rows = torch.repeat_interleave(counts)
        places = torch.arange(len(rows), device=rows.device) + (self.starts[user] - counts.cumsum(0) + counts)[rows]
        scores[rows, self.chosen[places]] = -torch.inf
        ranks = 1.0 + (scores[:, :unseen_item] > own).sum(1)
        return ranks.masked_fill((user == unseen_user) | (item == unseen_item), torch.inf)


def step(model: TwoTowers, batch: Mapping[str, Tensor], whole: Mapping[str, Tensor], k: int = 10) -> dict[str, Any]:
    """`whole` is the batch of all processes, so the negatives do not depend on how it is split."""
    users = model.user_vectors(batch["user"])
    own = (users * model.item_vectors(batch["item"])).sum(1)
    loss = ((users @ model.item_vectors(whole["item"]).T).logsumexp(1) - own).mean()
    if model.training:
        return {"loss": loss, "output": own}
    ranks = model.ranks(batch["user"], batch["item"])
    hits = (ranks <= k).float()
    return {"loss": loss, "output": own, "recall": hits.mean(), "ndcg": (hits / torch.log2(1 + ranks)).mean()}
