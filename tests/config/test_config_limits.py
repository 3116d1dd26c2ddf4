"""Config that would take all memory or time is refused at once."""

import re
from pathlib import Path

import pytest
from support import ROOT, refusal

from trainkit import limits


def doubling(first, template):
    return f"vars:\n  a0: {first}\n" + "".join(f"  a{n}: {template.format(n=n, last=n - 1)}\n" for n in range(1, 31))


RECIPES = {
    "nesting": ("vars: {a: " + "[" * 5000 + "]" * 5000 + "}", "nesting"),
    "an alias in itself": ("vars: &a {b: *a}", "nesting"),
    "aliases": (doubling("&a0 [1]", "&a{n} [*a{last}, *a{last}]"), "number of values"),
    "interpolations": (doubling("x", "'${{vars.a{last}}}${{.a{last}}}'"), "number of values"),
    "defaults": ("defaults: [big, _self_]", "leads back"),
}


@pytest.mark.parametrize("kind", RECIPES)
def test_an_absurd_recipe_is_refused(kind):
    Path("conf/recipe").mkdir(parents=True)
    Path("conf/recipe/big.yaml").write_text(RECIPES[kind][0])
    assert RECIPES[kind][1] in refusal("--config-dir=conf", "recipe=big")


def test_an_absurd_override_is_refused():
    assert "nesting" in refusal("vars.a=" + "[" * 500 + "]" * 500)


def test_the_manual_gives_each_limit():
    documented = re.findall(r"^\|[^|]*\| ([\d,]+)", (ROOT / "docs/limits.md").read_text(), re.MULTILINE)
    assert documented == [f"{value:,}" for name, value in vars(limits).items() if name.isupper()]
