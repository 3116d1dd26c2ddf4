"""The command line, and the only way into Hydra."""

import argparse
import contextlib
import itertools
import os
import signal
import sys
import traceback
from collections.abc import Iterator
from concurrent.futures import Future
from pathlib import Path
from typing import Any

from hydra.core.hydra_config import HydraConfig
from hydra.errors import HydraException
from omegaconf import DictConfig
from omegaconf.errors import OmegaConfBaseException

from trainkit.base.console import outlive_the_terminal, say
from trainkit.config.compose import BUILT_IN, PRIMARY, for_hydra, make_hydra, register_resolvers
from trainkit.config.edits import unescape
from trainkit.config.schema import Config
from trainkit.config.yaml_files import read_yaml
from trainkit.errors import Interrupted, TrainkitError, one_line
from trainkit.job import Job, execute
from trainkit.parallel.seats import under_torchrun
from trainkit.report.summary import Summary

_EXAMPLES = """examples:
  python -m trainkit recipe=recsys
  python -m trainkit recipe=recsys placement.embeddings=cpu placement.tower=cuda:0
  python -m trainkit recipe=recsys placement.tower=cuda:1 simulate.devices=2   # without a GPU
  python -m trainkit recipe=recsys parallel.mode=ddp parallel.processes=2
  python -m trainkit from_run=outputs/recsys/<time> command=evaluate
  python -m trainkit -m recipe=recsys optimizer.lr=1e-3,3e-3
  python -m trainkit --config-dir conf recipe=mine   # conf/recipe/mine.yaml

command= takes train, evaluate, predict, export, convert, plan or check. --cfg job shows every key."""


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> Any:
        raise TrainkitError(f"{message}. Settings are written key=value; --help shows examples.")


def _parse(words: list[str]) -> tuple[argparse.Namespace, _Parser]:
    parser = _Parser("python -m trainkit", add_help=False, description="Train any nn.Module under any placement.")
    parser.formatter_class = argparse.RawDescriptionHelpFormatter
    parser.add_argument("overrides", nargs="*", metavar="key=value", help="config overrides")
    parser.add_argument("-h", "--help", action="store_true", help="show this")
    parser.add_argument("-m", "--multirun", action="store_true", help="sweep over comma-separated values")
    parser.add_argument("-cd", "--config-dir", metavar="DIR", help="a folder with recipes or config groups of your own")
    parser.add_argument("-cn", "--config-name", metavar="NAME", help="start from NAME.yaml in that folder")
    parser.add_argument("-sc", "--shell-completion", action="store_true", help='eval "$(trainkit -sc install=bash)"')
    parser.add_argument("-c", "--cfg", choices=["job", "hydra", "all"], help="print the config instead of running")
    parser.add_argument("--resolve", action="store_true", help="with --cfg, fill in interpolations")
    arguments = parser.parse_intermixed_args(words)
    arguments.overrides = [for_hydra(each) for each in arguments.overrides]
    if arguments.config_name and not arguments.config_dir:
        arguments.config_dir, arguments.config_name = os.path.split(os.path.join(".", arguments.config_name))
    named = {"--config-dir": arguments.config_dir, "--config-name": arguments.config_name}
    arguments.flags = [word for flag, value in named.items() if value for word in (flag, value)]
    return arguments, parser


def _help(parser: _Parser, config_dir: str | None) -> str:
    folders = [BUILT_IN, *([Path(config_dir)] if config_dir else [])]
    recipes = {path.stem: path for folder in folders for path in sorted(folder.glob("recipe/*.yaml"))}
    lines = []
    for name, path in recipes.items():
        comments = (line[1:].strip() for line in read_yaml(path).splitlines() if line.startswith("#"))
        lines.append(f"  {name:<16}{next((each for each in comments if not each.startswith('@')), '')}")
    parser.epilog = "recipes:\n" + "\n".join(lines).replace("%", "%%") + "\n\n" + _EXAMPLES
    return parser.format_help()


@contextlib.contextmanager
def _hydra(arguments: argparse.Namespace) -> Iterator[Any]:
    register_resolvers()
    try:
        yield make_hydra(arguments.config_dir, arguments.config_name)
    except OSError as error:
        raise TrainkitError(f"Cannot use {error.filename}: {error.strerror}. Choose another hydra.run.dir.") from None
    except (HydraException, OmegaConfBaseException) as error:
        reason = one_line(str(error).split("Config search path")[0] or error.__cause__ or error)
        raise TrainkitError(f"The config cannot be composed: {unescape(reason)}.") from None


def run_one(words: list[str], given: dict[str, Any]) -> tuple[Summary, Config]:
    arguments, _ = _parse(words)
    if arguments.multirun:
        raise TrainkitError("trainkit.run runs one job. For a sweep, call it in a loop, or use python -m trainkit -m.")

    outcome: Future[tuple[Summary, Config]] = Future()  # Hydra would add its own words to an error

    def task(composed: DictConfig) -> None:
        try:
            job = Job.from_hydra(composed, arguments.flags, given)
            outcome.set_result((execute(job), job.config))
        except Exception as error:
            outcome.set_exception(error)
        with contextlib.suppress(OSError):
            os.rmdir(HydraConfig.get().runtime.output_dir)  # if nothing came of it

    with _hydra(arguments) as hydra:
        hydra.run(PRIMARY, task, arguments.overrides, with_log_configuration=False)
    return outcome.result()


def command_line() -> int:
    outlive_the_terminal()
    return main(sys.argv[1:])


def main(words: list[str]) -> int:
    """Returns the exit status."""
    try:
        arguments, parser = _parse(words)
        if arguments.help or not words:
            print(_help(parser, arguments.config_dir))
        elif arguments.shell_completion:
            _complete(arguments.overrides)
        elif arguments.cfg:
            with _hydra(arguments) as hydra:
                hydra.show_cfg(PRIMARY, arguments.overrides, arguments.cfg, None, arguments.resolve)
        elif arguments.multirun:
            from trainkit.sweeps.run import sweep

            with _hydra(arguments) as hydra:
                sweep(hydra, arguments.overrides, arguments.flags)
        else:
            run_one(words, {})
    except KeyboardInterrupt as interrupt:
        return 128 + (interrupt.signal if isinstance(interrupt, Interrupted) else signal.SIGINT)
    except Exception as error:
        if under_torchrun() or _is_in_a_group():
            _report_once(error)
        if not isinstance(error, TrainkitError) or os.environ.get("HYDRA_FULL_ERROR") == "1":
            raise
        say(f"Error: {error}", is_error=True)
        return 1
    return 0


def _complete(request: list[str]) -> None:
    """Answer the shell's completion request. The line being typed may name a config folder, or be wrong so far."""
    typed = os.environ.get("COMP_LINE", "").split()
    pairs = (pair for pair in itertools.pairwise(typed) if pair[0] in ("-cd", "--config-dir", "-cn", "--config-name"))
    try:
        with _hydra(_parse([word for pair in pairs for word in pair])[0]) as hydra:
            hydra.shell_completion(PRIMARY, request)
    except (TrainkitError, ValueError, AssertionError) as error:
        if not typed:
            raise TrainkitError(
                f'{one_line(error)}. For completion, run eval "$(trainkit -sc install=bash)".'
            ) from None


def _is_in_a_group() -> bool:
    return "torch.distributed" in sys.modules and sys.modules["torch.distributed"].is_initialized()


def _report_once(error: Exception) -> None:
    """Under another launcher, show an error in only one of the ranks that meet it, and exit."""
    from trainkit.parallel.group import first_to_report, lost_a_peer

    rank = os.environ.get("RANK", os.environ.get("SLURM_PROCID"))
    if lost_a_peer(error):
        say(f"Rank {rank} is ending: another rank failed, or was silent for parallel.timeout.", is_error=True)
    elif first_to_report(error):
        text = (
            f"Error: {error}" if isinstance(error, TrainkitError) else f"Rank {rank} failed:\n{traceback.format_exc()}"
        )
        say(text, is_error=True)
    sys.stdout.flush()
    sys.stderr.flush()
    os._exit(1)  # a clean exit could wait for ever on a broken collective
