"""Writing every user's and item's vector, for an index of nearest neighbours."""

from typing import Any

import pyarrow as pa
import pyarrow.parquet
import torch

_AT_ONCE = 1 << 16


class WriteVectors:
    """A callback. users.parquet and items.parquet, in the run folder, get the columns `id` and `vector`."""

    def __init__(self, users: Any, items: Any) -> None:
        self.ids = {"user": users, "item": items}

    def on_end(self, run: Any) -> None:
        """Every process looks the rows up, since each holds only some of them."""
        run.model.eval()
        for name, ids in self.ids.items():
            with torch.no_grad():
                rows = torch.arange(len(ids)).split(_AT_ONCE)
                vectors = torch.cat([getattr(run.model, f"{name}_vectors")(each).float().cpu() for each in rows])
            if run.rank == 0:
                column = pa.FixedSizeListArray.from_arrays(vectors.numpy().reshape(-1), vectors.shape[1])
                pyarrow.parquet.write_table(pa.table({"id": ids, "vector": column}), run.folder / f"{name}s.parquet")
        run.model.train()
