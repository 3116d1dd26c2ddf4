"""Draw docs/speed.png from the figures that the other benchmarks left in outputs/benchmarks.json."""

import json

import matplotlib.pyplot as plt
from common import HERE

BARS = {
    "recsys step, beside FBGEMM, 1 thread": "recsys step/speed beside FBGEMM, 1 threads",
    "the same, 2 threads": "recsys step/speed beside FBGEMM, 2 threads",
    "recsys epoch, beside Lightning": "recsys epoch/speed beside careful Lightning",
    "HDF5 rows beyond memory, contiguous": "hdf5/contiguous rows beyond the buffer, warm, beside careful code",
    "in chunks": "hdf5/chunked rows beyond the buffer, warm, beside careful code",
    "with gzip": "hdf5/gzip rows beyond the buffer, warm, beside careful code",
    "HDF5 volumes": "hdf5/volumes, warm, beside careful code",
    "HDF5 patches": "hdf5/chunked patches, warm, beside careful code",
}

if __name__ == "__main__":
    figures = json.loads((HERE.parent / "outputs/benchmarks.json").read_text())
    _, axes = plt.subplots(figsize=(8, 3.4), layout="constrained")
    for label, name in reversed(BARS.items()):
        low, middle, high = (figures[name][each] for each in ("low", "median", "high"))
        axes.barh(label, middle, xerr=[[middle - low], [high - middle]], color="#5b8fc7")
        axes.annotate(f" {middle:.1f}x", (high, label), va="center")
    axes.axvline(1, color="gray", linestyle=":")
    axes.set(xlim=(0, 3), xlabel="times as fast as the careful peer (median and range)")
    axes.spines[["top", "right"]].set_visible(False)
    plt.savefig(HERE.parent / "docs/speed.png", dpi=110)
