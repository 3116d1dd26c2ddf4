"""The program of one launched process. It leaves its outcome in a file, for the launcher to report once."""

import os
import pickle
import signal
import sys
import threading
import traceback
from pathlib import Path
from typing import Any

from trainkit.base.console import outlive_the_terminal
from trainkit.errors import Interrupted, TrainkitError
from trainkit.imports import import_torch
from trainkit.parallel.seats import Seat


def _die_with_launcher() -> None:
    os.read(0, 1)
    os.killpg(0, signal.SIGKILL)


def _run(folder: Path) -> tuple[str, Any]:
    from trainkit.parallel.group import lost_a_peer, process_group

    try:
        work, timeout = pickle.loads((folder / "work").read_bytes())
        with process_group(Seat.of_torchrun(), timeout, f"file://{folder}/store") as world:
            return "done", work(world)
    except KeyboardInterrupt as interrupt:
        return "interrupted", interrupt.signal if isinstance(interrupt, Interrupted) else signal.SIGINT
    except TrainkitError as error:
        return "refused", str(error)
    except Exception as error:
        return "lost" if lost_a_peer(error) else "raised", traceback.format_exc().rstrip()


def main(folder: Path) -> None:
    outlive_the_terminal()
    threading.Thread(target=_die_with_launcher, daemon=True).start()
    import_torch()
    kind, detail = _run(folder)
    aside = folder / f"aside{os.environ['RANK']}"
    aside.write_bytes(pickle.dumps((kind, detail)))
    aside.rename(folder / f"outcome{os.environ['RANK']}")
    if kind != "done":  # a clean exit could wait for ever on a broken collective
        sys.stdout.flush()
        os._exit(1)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
