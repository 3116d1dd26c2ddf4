"""Documents that every Python has: the docstrings of its standard library."""

import ast
import json
import sysconfig
from pathlib import Path

from trainkit.recipes.generated import once

_PACKAGES = "asyncio", "email", "logging"
_DOCUMENTED = ast.Module, ast.ClassDef, ast.FunctionDef, ast.AsyncFunctionDef


def generate(each: int = 60) -> Path:
    """Runs of docstrings, each labelled with the package that it is from."""

    def write(folder: Path) -> None:
        with open(folder / "documents.jsonl", "w", encoding="utf-8") as file:
            for package in _PACKAGES:
                sources = sorted(Path(sysconfig.get_path("stdlib"), package).glob("*.py"))
                nodes = (node for source in sources for node in ast.walk(ast.parse(source.read_bytes())))
                words = " ".join(
                    ast.get_docstring(node) or "" for node in nodes if isinstance(node, _DOCUMENTED)
                ).split()
                for start in range(0, len(words), 120)[:each]:
                    print(json.dumps({"text": " ".join(words[start : start + 120]), "label": package}), file=file)

    return once(
        f"docstrings-{each}", f"docstrings of Python's {', '.join(_PACKAGES)} packages, labelled by package", write
    )
