"""Train the zoo, print each run that is not equal to the plain loop, and count the results.

    make zoo
    make zoo ARGS="--layouts ddp --share 1/10"
    make zoo ARGS="--layouts dp,offload causal/opt lora/llama"

The exit status is 1 if any run is wrong or crashes.
"""

import argparse
import gc
import sys
from collections import Counter

import torch
from ranks import Ranks

from trainkit.report.text import columns
from zoo import layouts, toys, trial


def _arguments():
    parser = argparse.ArgumentParser("zoo", description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("names", nargs="*", help="such as causal/llama; all by default")
    parser.add_argument("--layouts", default="scattered,offload,micro,recompute,dp", help=", ".join(layouts.LAYOUTS))
    parser.add_argument("--share", default="1/1", help="2/10 is every tenth model, from the second")
    parser.add_argument("--verbose", action="store_true", help="also print equal runs, and why a model has no toy")
    arguments = parser.parse_args()
    arguments.layouts = arguments.layouts.split(",")
    if unknown := set(arguments.layouts) - layouts.LAYOUTS.keys():
        parser.error(f"there is no layout {unknown.pop()}")
    return arguments


def _show(name, layout, result, detail):
    print(f"{name} {layout}: {result}  {' '.join(detail.split())[:500]}", flush=True)


def main():
    arguments = _arguments()
    first, stride = map(int, arguments.share.split("/"))
    names = (arguments.names or toys.names())[first - 1 :: stride]
    torch.set_num_threads(1)

    counts, without_toy = {layout: Counter() for layout in arguments.layouts}, 0
    with Ranks(2) as ranks:
        for name in names:
            gc.collect()
            gc.freeze()  # or each start of the simulator would search all that has been imported for garbage
            try:
                with trial.quiet():
                    toy = toys.make(name)
            except toys.NoToy as reason:
                without_toy += 1
                if arguments.verbose:
                    _show(name, "", "no toy", str(reason))
                continue
            for layout in arguments.layouts:
                verdict = trial.judge(toy, layout, ranks.run)
                counts[layout][verdict.result] += 1
                if arguments.verbose or verdict.result != "equal":
                    _show(name, layout, *verdict)

    gc.unfreeze()
    total = sum(counts.values(), Counter())
    rows = [[name, *(str(row[result]) for result in trial.RESULTS)] for name, row in (counts | {"all": total}).items()]
    print(f"\n{len(names) - without_toy} models; {without_toy} more do not shrink to a toy that trains.")
    print(columns([["layout", *trial.RESULTS], *rows], right=range(1, len(trial.RESULTS) + 1)))
    return int(bool(total["wrong"] or total["crashed"]))


if __name__ == "__main__":
    sys.exit(main())
