"""`command=plan`: show the layout and its cost, without allocating the model."""

from typing import Any

from trainkit.build.session import Session
from trainkit.trainer.scoring import make_metrics


def run(session: Session) -> dict[str, Any]:
    # Making what training would make checks the config, and counts the libraries' memory.
    if session.splits.has("val"):
        make_metrics(session.config.task.metrics, session.targets)
    if session.config.tables.modules:
        from trainkit.tables import kernels

        kernels.sort()
    session.decide(session.splits.get("train") if session.splits.has("train") else None)
    estimate = session.plan.estimate
    return {
        "fits": all(each.fits for each in estimate.memory.values()),
        "peak_bytes": session.plan.to_json()["peak_bytes"],
    }
