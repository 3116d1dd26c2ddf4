"""The project as a whole: its wheel, its layers and its manual."""

import ast
import dataclasses
import os
import re
import shlex
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest
from support import ROOT

import trainkit
from trainkit.cli import main
from trainkit.config.data_schema import FieldConfig
from trainkit.config.schema import Config

# Each may import only from those before it, and packages in one group not from each other.
LAYERS = """redaction errors addresses limits,callback,imports,internals config sim base plan
placement,tables,data,checkpoint,report offload tasks,parallel sharding engine pipeline lightning probes trainer
assemble checking,outputs commands run_folder,local_copies job sweeps cli api __init__,__main__"""
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def test_imports_point_one_way():
    level = {name: index for index, group in enumerate(LAYERS.split()) for name in group.split(",")}
    for path in ROOT.glob("trainkit/**/*.py"):
        own = path.relative_to(ROOT / "trainkit").parts[0].removesuffix(".py")
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.ImportFrom) and node.module.startswith("trainkit"):
                other = node.module.split(".")[1] if "." in node.module else node.names[0].name
                assert other == own or level[other] < level[own], f"{path} imports {other}"


@pytest.mark.slow
def test_a_run_imports_only_what_it_uses(new_interpreters):
    script = """
import sys, torch, trainkit
data = torch.utils.data.TensorDataset(torch.ones(4, 2), torch.ones(4, 1))
trainkit.run("task.loss=torch.nn.MSELoss", model=torch.nn.Linear(2, 1), train=data)
print(*sys.modules)
"""
    imported = set(subprocess.check_output([sys.executable, "-c", script], text=True).splitlines()[-1].split())
    assert "trainkit.trainer.loop" in imported
    assert not imported & {"numba", "h5py", "pyarrow", "torchmetrics", "transformers", "trainkit.sim"}


def test_no_two_test_files_have_one_name():
    """Configs name models by their test's module."""
    names = [path.name for path in ROOT.glob("tests/**/test_*.py")]
    assert len(names) == len(set(names))


def test_the_public_surface():
    assert trainkit.__all__ == ["Callback", "TrainkitError", "place", "run"]


@pytest.mark.slow
def test_the_wheel_holds_everything_and_runs_from_any_folder(new_interpreters):
    sources = {"trainkit": "trainkit", "conf": "trainkit/conf", "recipes": "trainkit/recipes"}
    for name in sources:
        shutil.copytree(ROOT / name, f"source/{name}", ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md"):
        shutil.copy(ROOT / name, "source")
    expected = {
        f"{inside}/{path.relative_to(f'source/{name}')}"
        for name, inside in sources.items()
        for path in Path("source", name).rglob("*")
        if path.is_file()
    }
    subprocess.run(
        [sys.executable, "-m", "build", "--wheel", "--no-isolation", "-o", "dist", "source"],
        check=True,
        capture_output=True,
    )
    with zipfile.ZipFile(next(Path("dist").iterdir())) as wheel:
        assert {name for name in wheel.namelist() if ".dist-info" not in name} == expected
        wheel.extractall("site")
    command = [sys.executable, "-m", "trainkit", "recipe=recsys", "trainer.max_steps=2", "hydra.run.dir=run"]
    done = subprocess.run(command, env=os.environ | {"PYTHONPATH": os.path.abspath("site")}, capture_output=True)
    assert done.returncode == 0 and b"leaked" not in done.stderr, done.stderr
    assert os.path.abspath("site") in Path("run/checkpoints/last/state.json").read_text()


def keys(section, prefix=""):
    for field in dataclasses.fields(section):
        yield from (
            keys(field.type, f"{prefix}{field.name}.")
            if dataclasses.is_dataclass(field.type)
            else [prefix + field.name]
        )


def test_the_key_reference_is_the_schema():
    documented = re.findall(r"^\| `([\w.<>]+)` \|", (ROOT / "docs/config.md").read_text(), re.MULTILINE)
    assert sorted(documented) == sorted([*keys(Config), *keys(FieldConfig, "data.fields.<name>.")])


@pytest.mark.slow
@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_manuals_examples_run(page, monkeypatch):
    """Runs `sh` and Python blocks, and writes those that start with a file name. `console` ones are only composed."""
    monkeypatch.syspath_prepend(os.getcwd())
    text = page.read_text()
    assert all((page.parent / link).exists() for link in re.findall(r"\]\((?!http)([^)#]+)", text))
    for language, code in re.findall(r"```(\w+)\n(.*?)```", text, re.DOTALL):
        if named := re.match(r"(?:# @package.*\n)?# ([\w/]+\.(py|yaml))\n", code):
            Path(named[1]).parent.mkdir(parents=True, exist_ok=True)
            Path(named[1]).write_text(code)
        elif language == "python":
            exec(code, {"__name__": "example"})
        elif language in ("sh", "console"):
            for words in (shlex.split(line, comments=True) for line in code.replace("\\\n", " ").splitlines()):
                if words[:3] == ["python", "-m", "trainkit"]:
                    only_composed = ["--cfg", "job"] * (language == "console")
                    needs_more = only_composed and any(re.match("-m$|from_run=", each) for each in words[3:])
                    assert needs_more or main(words[3:] + only_composed) == 0, words
