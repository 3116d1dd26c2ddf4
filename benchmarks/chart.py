"""Draw docs/speed.png from the figures that the other benchmarks left in outputs/benchmarks.json."""

import json
import statistics

import matplotlib.pyplot as plt
from common import HERE

BARS = {
    "row-wise Adagrad, beside FBGEMM": "tables/rowwise_adagrad/bags",
    "Adagrad, beside FBGEMM": "tables/adagrad/bags",
    "SGD, beside FBGEMM": "tables/sgd/bags",
    "Adam, beside SparseAdam": "tables/adam/bags",
    "recsys step, beside FBGEMM": "recsys step/speed",
    "recsys epoch, beside Lightning": "recsys epoch/speed",
    "HDF5 volumes, beside a DataLoader": "hdf5/volumes, warm",
    "HDF5 rows, beside a DataLoader": "hdf5/contiguous, warm",
}

if __name__ == "__main__":
    figures = json.loads((HERE.parent / "outputs/benchmarks.json").read_text())
    _, axes = plt.subplots(figsize=(8, 3.4), layout="constrained")
    for label, prefix in reversed(BARS.items()):
        cases = [each["median"] for name, each in figures.items() if name.startswith(prefix)]
        middle = statistics.median(cases)
        axes.barh(label, middle - 1, left=1, xerr=[[middle - min(cases)], [max(cases) - middle]], color="#5b8fc7")
        axes.annotate(f" {middle:.{int(middle < 10)}f}x", (max(cases), label), va="center")
    axes.set(xscale="log", xlim=(1, 300), xlabel="times as fast as the peer (median and range over the cases)")
    axes.xaxis.set_major_formatter("{x:g}")
    axes.spines[["top", "right"]].set_visible(False)
    plt.savefig(HERE.parent / "docs/speed.png", dpi=110)
