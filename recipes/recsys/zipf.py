"""Generated clicks for a very large table."""

from pathlib import Path

import h5py
import numpy as np

from trainkit.recipes.generated import once


def zipf_ids(generator: np.random.Generator, rows: int, count: int, exponent: float = 1.05) -> np.ndarray:
    """Ids whose frequency falls as a power of their rank, with the ranks scattered over the table."""
    power = 1 - exponent
    ranks = (1 + generator.random(count) * ((rows + 1.0) ** power - 1)) ** (1 / power)
    return ranks.astype(np.int64) * 2_654_435_761 % rows


def generate(rows: int, samples: int) -> Path:
    def write(folder: Path) -> None:
        generator = np.random.default_rng(0)
        item, numbers = (zipf_ids(generator, rows, samples), generator.normal(size=(samples, 4)).astype(np.float32))
        logits = 2 * np.sin(item) + numbers[:, 0]
        with h5py.File(folder / "clicks.h5", "w") as file:
            file.update(
                item=item, numbers=numbers, label=(generator.logistic(size=samples) < logits).astype(np.float32)
            )

    return once(f"zipf-{rows}-{samples}", f"{samples:,} made-up clicks on Zipf ids", write)
