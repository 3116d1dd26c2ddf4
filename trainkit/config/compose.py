"""Hydra, taught trainkit's rules for recipes and overrides."""

import contextlib
import copy
import dataclasses
import itertools
import os
import re
from pathlib import Path
from typing import Any

from hydra import version
from hydra.core.config_store import ConfigStore
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Override, Quote, QuotedString
from hydra.errors import ConfigCompositionException, HydraException
from hydra.plugins.config_source import ConfigResult
from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf, open_dict
from omegaconf.errors import OmegaConfBaseException
from omegaconf.resolvers import oc

from trainkit import limits, redaction
from trainkit.config import edits, locations, saved
from trainkit.config.schema import Config
from trainkit.config.targets import LATE, placeholder
from trainkit.config.yaml_files import check_interpolations, load_yaml
from trainkit.errors import TrainkitError, one_line, suggest
from trainkit.internals.hydra import FileSource, Hydra, Loader, SourcesRegistry, create_config_search_path

PRIMARY = "trainkit"
_PACKAGE = Path(__file__).parents[1]
BUILT_IN = _PACKAGE / "conf" if (_PACKAGE / "conf").is_dir() else _PACKAGE.parent / "conf"


def make_hydra(config_dir: str | None, config_name: str | None = None) -> Hydra:
    version.setbase("1.3")
    search_path = create_config_search_path(f"yaml://{BUILT_IN}")
    if config_dir is not None:
        if not os.path.isdir(config_dir):
            raise TrainkitError(f"--config-dir {config_dir} is not a folder. Name the one that holds recipe/.")
        search_path.prepend("user", f"yaml://{os.path.abspath(config_dir)}")  # a user's recipe beats ours
    SourcesRegistry.instance().register(_YamlSource)
    loader = _Loader(search_path)
    loader.own_primary = config_name and config_name.removesuffix(".yaml")
    if loader.own_primary and not loader.repository.config_exists(loader.own_primary):
        raise TrainkitError(
            f"--config-name {config_name}: there is no {loader.own_primary}.yaml in {config_dir}. "
            "Name its folder with --config-dir."
        )
    return Hydra(task_name="trainkit", config_loader=loader)


def for_hydra(override: str) -> str:
    """Spell an override so that Hydra parses it, whatever its glob or file name holds."""
    depth = max(itertools.accumulate((each in "[{") - (each in "]}") for each in override), default=0)
    depth += override.partition("=")[0].count(".")
    limits.require(depth, limits.YAML_DEPTH, f"The nesting of the override {override[:40]}...", "Flatten it.")
    escaped = edits.escape(override)
    key, equals, value = escaped.partition("=")
    parser = OverridesParser.create()
    for attempt in (escaped, f"{key}={quoted(value)}"):
        try:
            parser.parse_overrides([attempt])
            return attempt
        except HydraException:
            if not equals or value.startswith(("[", "{", "'", '"')):
                break
    raise TrainkitError(
        f"Cannot read the override {override}. Write key=value, key=[a,b] or key={{a:1,b:2}}, "
        "with quotes around a value that holds brackets or commas. A key with brackets needs an override of its "
        "own, as in placement.layers.[0-3]=cpu."
    )


def quoted(text: str) -> str:
    """Quote text so that Hydra takes it literally as an override's value."""
    return QuotedString(text, Quote.single).with_quotes()


def resolve(config: DictConfig) -> edits.Settings:
    """Plain settings. Values that depend on the data stay as placeholders until it is open."""
    register_resolvers()
    try:
        with contextlib.suppress(RecursionError):  # OmegaConf names the key
            check_interpolations(OmegaConf.to_container(config))
        settings: Any = OmegaConf.to_container(config, resolve=True, throw_on_missing=True)
    except OmegaConfBaseException as error:
        reason = one_line(str(error).splitlines()[0])
        raise TrainkitError(f"{error.full_key} has no value: {reason}. Set it, or correct it.") from None
    return settings


def register_resolvers() -> None:
    for name in LATE:
        OmegaConf.register_new_resolver(name, lambda of="", name=name: placeholder(name, of), replace=True)
    OmegaConf.register_new_resolver("recipe_name", lambda name: name or "run", replace=True)
    OmegaConf.register_new_resolver("recipes", lambda: str(BUILT_IN.parent / "recipes"), replace=True)
    OmegaConf.register_new_resolver("oc.env", _from_environment, replace=True)


def _from_environment(name: str, *default: Any) -> str | None:
    if os.environ.get(name):
        redaction.variables[name] = os.environ[name]
    return oc.env(name, *default)


class _YamlSource(FileSource):
    """A recipe is always at the top level of the config."""

    @staticmethod
    def scheme() -> str:
        return "yaml"

    def load_config(self, config_path: str) -> ConfigResult:
        config, text = load_yaml(self.file_of(config_path))
        header = self.header_of(text)
        if config_path.startswith("recipe/"):
            header["package"] = "_global_"
        return ConfigResult(provider=self.provider, path=self.full_path(), config=config, header=header)


class _Loader(Loader):
    """Leaves config groups and `hydra.*` to Hydra, and applies all other overrides by our rules."""

    own_primary: str | None = None  # of --config-name

    def load_configuration(
        self,
        config_name: str | None,
        overrides: list[str],
        run_mode: RunMode,
        from_shell: bool = True,
        validate_sweep_overrides: bool = True,
    ) -> DictConfig:
        parsed = OverridesParser.create().parse_overrides(overrides)
        if validate_sweep_overrides:
            self.validate_sweep_overrides_legal(parsed, run_mode, from_shell)
        self._check_recipe(parsed)
        locations.refuse_credentials({each.key_or_group: each.input_line for each in parsed})
        if self.own_primary:
            config_name, defaults = f"{PRIMARY}_with_own", ["hydra_base", self.own_primary, "_self_"]
            ConfigStore.instance().store(config_name, {"defaults": defaults})
        theirs = [line for line, each in zip(overrides, parsed, strict=True) if self._is_hydras(each)]
        while True:
            try:
                composed = super().load_configuration(config_name, theirs, run_mode, from_shell, False)
                break
            except RecursionError:
                raise TrainkitError(
                    "A config file's defaults list leads back to that file. Look for one that names itself, or a "
                    "recipe of your own with the name of the built-in one that it extends, and rename it."
                ) from None
            except ConfigCompositionException as error:  # a user's own config group needs no + either
                wanted = re.search(r"To append to your default list use \+(\S+)", str(error))
                if not wanted or wanted[1] not in theirs:
                    raise
                theirs[theirs.index(wanted[1])] = f"+{wanted[1]}"

        ours = [each for each in parsed if not self._is_hydras(each) and not each.is_sweep_override()]
        changes = [
            (edits.unescape(each.key_or_group), edits.REMOVE if each.is_delete() else edits.unescaped(each.value()))
            for each in ours
        ]
        settings, sample = self._merged_layers({})
        if run := dict(changes).get("from_run", settings["from_run"]):
            settings, sample = self._merged_layers(
                saved.settings_of(resolve(OmegaConf.create({"from_run": str(run)}))["from_run"])
            )
        edits.apply(settings, changes)
        if run:
            saved.start_from(settings, str(run))
        locations.refuse_credentials(settings)
        _drop_sample_splits(settings, sample, [key for key, _ in changes])

        task = [line for line, each in zip(overrides, parsed, strict=True) if not each.is_hydra_override()]
        # A sweeper parses the overrides again, so it needs them escaped.
        composed.hydra.overrides.task = task if run_mode == RunMode.MULTIRUN else list(map(edits.unescape, task))
        composed.hydra.job.override_dirname = edits.unescape(",".join(sorted(task)))
        with open_dict(composed):
            for name in set(composed) - {"hydra"}:
                del composed[name]
            composed.update(settings)
        locations.require_local_folders(composed)
        return composed

    def load_sweep_config(self, master_config: DictConfig, sweep_overrides: list[str]) -> DictConfig:
        """Sweepers reorder overrides, and then a mapping could wipe out the dotted key that followed it."""
        given: Any = OmegaConf.to_container(master_config.hydra.overrides.task)
        places = {line.partition("=")[0]: index for index, line in enumerate(given)}
        ordered = sorted(sweep_overrides, key=lambda line: places.get(line.partition("=")[0], len(places)))
        return super().load_sweep_config(master_config, ordered)

    def _merged_layers(self, base: edits.Settings) -> tuple[edits.Settings, edits.Settings]:
        """The settings before any override, and the `data` section of the built-in recipes among their files."""
        settings = dataclasses.asdict(Config()) | base
        data = copy.deepcopy(base.get("data", {}))
        sample = {name: each for name, each in data.items() if re.search(r"\$\{recipes:|trainkit\.recipes", str(each))}
        for provider, layer in copy.deepcopy(self.layers):
            layer.pop("hydra", None)
            if provider == "main":
                sample |= copy.deepcopy(layer.get("data", {}))
            if "placement" in layer:
                layer["placement"] = edits.flat_placement(layer["placement"])
            edits.merge(settings, layer)
        return settings, sample

    def _is_hydras(self, override: Override) -> bool:
        is_group = self.repository.group_exists(override.key_or_group) and not isinstance(override.value(), dict)
        return override.is_hydra_override() or is_group

    def _check_recipe(self, overrides: list[Override]) -> None:
        known = self.get_group_options("recipe")
        for each in overrides:
            if each.key_or_group == "recipe" and isinstance(each.value(), str):
                name = str(each.value())
                if not self.repository.config_exists(f"recipe/{name}"):
                    raise TrainkitError(
                        f"recipe={name}: there is no such recipe. {suggest(name, known, 'recipes')} "
                        f"For your own, write conf/recipe/{name}.yaml and add --config-dir conf."
                    )


def _drop_sample_splits(settings: edits.Settings, sample: edits.Settings, edited: list[str]) -> None:
    """Remove a built-in recipe's sample validation data if the model trains on other data."""
    data = settings.get("data")
    if not isinstance(data, dict) or data.get("train") == sample.get("train"):
        return
    if any(key.startswith("data.train.") for key in edited):  # still the sample, with other arguments
        return
    for split in ("val", "test"):
        value = data.get(split)
        is_data = isinstance(value, str) or (isinstance(value, dict) and "_target_" in value)
        if is_data and value == sample.get(split) and f"data.{split}" not in edited:
            data[split] = None
