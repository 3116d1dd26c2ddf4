"""The recipes on public data: `quality.py DATA [name ...]`. docs/benchmarks.md says what the folder DATA holds."""

import gzip
import json
import random
import sys
from pathlib import Path

import h5py
import numpy as np
from common import in_new_process, quietly, report, scratch


def gpt2(data: Path) -> None:
    with open(data / "wikitext-2-raw/wiki.test.raw", encoding="utf-8") as file:
        Path("test.txt").write_text("\n\n".join(line if line.strip() else "" for line in file), "utf-8")
    words = (
        "recipe=svd_lm",
        "model.name=openai-community/gpt2",
        "transforms=[]",
        "data.reader.window=1024",
        "data.batch_size=1",
    )
    score = quietly(*words, "command=evaluate", "data.val=test.txt")["metrics"]["val/perplexity"]
    report("quality/gpt2 perplexity on WikiText-2", score, "29.94 within 1%")


def svd(data: Path) -> None:
    runs = {
        "whole": ("command=evaluate", "transforms=[]"),
        "ratio 1.0": ("command=evaluate", "transforms.0.ratio=1"),
        "ratio 0.5": ("command=evaluate",),
        "ratio 0.5, tuned": (),
    }
    for name, words in runs.items():
        report(f"quality/distilgpt2 perplexity, {name}", quietly("recipe=svd_lm", *words)["metrics"]["val/perplexity"])


def turbine(data: Path) -> None:
    words = (
        "data.fields.x.key=[AT,AP,AH,AFDP,GTEP,TIT,TAT,TEY,CDP]",
        "data.fields.y.key=[CO,NOX]",
        "model.weights=[1,0.05]",
    )
    split = "simulate.devices=2", "placement={default:cuda:1,body:cuda:0,body.0:cpu}"
    metrics = quietly("recipe=weighted_mse", f"data.train={data}/gas-turbine/gt_2015.csv", *words, *split)["metrics"]
    report("quality/gas turbine RMSE, CO", metrics["val/rmse/0"], "< 1.28")
    report("quality/gas turbine RMSE, NOx", metrics["val/rmse/1"], "< 7.0")


def vessels(data: Path) -> None:
    arrays = np.load(data / "vesselmnist3d/vesselmnist3d.npz")
    for split in ("train", "val", "test"):
        Path(split).mkdir()
        for index, (cube, label) in enumerate(zip(arrays[f"{split}_images"], arrays[f"{split}_labels"], strict=True)):
            with h5py.File(f"{split}/{index}.h5", "w") as file:
                file.update(dataset=cube / 255, label=label[0])
    words, scores = ("recipe=volumes_classes", "data.train=train", "data.val=val", "data.test=test"), []
    for seed in range(3):
        best = quietly(*words, f"seed={seed}", "trainer.epochs=12")["best"]["checkpoint"]
        scores.append(quietly(*words, "command=evaluate", f"checkpoint.load={best}")["metrics"]["test/auc"])
    report("quality/VesselMNIST3D test AUC", scores, ">= 0.82")


def documents(data: Path) -> None:
    with gzip.open(data / "onestopenglish/onestopenglish.jsonl.gz", "rt") as file:
        lines = {line: json.loads(line)["article"] for line in file}
    articles = sorted(set(lines.values()))
    held_out = random.Random(0).sample(articles, len(articles) // 5)
    for split in ("train", "val"):
        Path(f"{split}.jsonl").write_text(
            "".join(line for line, article in lines.items() if (article in held_out) == (split == "val"))
        )
    metrics = quietly("recipe=doc_classifier", "data.train=train.jsonl", "data.val=val.jsonl")["metrics"]
    report("quality/OneStopEnglish accuracy after the last epoch", metrics["val/accuracy"], ">= 0.70")


def plans(data: Path) -> None:
    for recipe in ("recsys", "weighted_mse", "volumes", "svd_lm", "doc_classifier"):
        words = (
            f"recipe={recipe}",
            "simulate.devices=2",
            "trainer.epochs=1",
            f"trainer.max_steps={3 if recipe == 'svd_lm' else 50}",
        )
        planned, measured = (
            in_new_process(*words, f"command={name}", folder=recipe + name)["peak_bytes"] for name in ("plan", "train")
        )
        for device, peak in measured.items():
            # The host also holds a simulated device's bytes, which a real card would not cost it.
            expected = sum(planned.values()) if device == "cpu" else planned[device]
            report(f"plan/estimate over measured peak, {recipe}, {device}", expected / peak, "0.9 to 1.1")


if __name__ == "__main__":
    folder = Path(sys.argv[1]).resolve()
    for name in sys.argv[2:] or ["turbine", "vessels", "documents", "svd", "plans", "gpt2"]:
        with scratch():
            globals()[name](folder)
