"""`command=plan`: show the layout and its cost, without allocating the model."""

from typing import Any

from trainkit.build.session import Session


def run(session: Session) -> dict[str, Any]:
    session.decide(session.splits.get("train") if session.splits.has("train") else None)
    estimate = session.plan.estimate
    return {
        "fits": all(each.fits for each in estimate.memory.values()),
        "peak_bytes": session.plan.to_json()["peak_bytes"],
    }
