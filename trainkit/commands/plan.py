"""`command=plan`: show the layout and its cost, without allocating the model."""

from trainkit.assemble.context import Context
from trainkit.assemble.model import build_model
from trainkit.assemble.planning import plan_model
from trainkit.report.summary import Summary
from trainkit.trainer.metrics import Metrics


def run(context: Context) -> Summary:
    # Making what training would make checks the config, and counts the libraries' memory.
    if context.splits.has("val"):
        Metrics(context.config.task, context.targets)
    if context.config.tables.modules:
        from trainkit.tables import kernels

        kernels.sort()
    built = build_model(context, context.given.get("model"))
    plan = plan_model(context, built, context.splits.get("train") if context.splits.has("train") else None).plan
    return {
        "fits": all(each.fits for each in plan.estimate.memory.values()),
        "peak_bytes": plan.to_json()["peak_bytes"],
    }
