"""Hydra's private classes. They are the reason for the pin below Hydra 1.4."""

from pathlib import Path
from typing import Any

from hydra._internal.config_loader_impl import ConfigLoaderImpl
from hydra._internal.core_plugins.file_config_source import FileConfigSource
from hydra._internal.hydra import Hydra
from hydra._internal.sources_registry import SourcesRegistry
from hydra._internal.utils import create_config_search_path
from omegaconf import DictConfig, OmegaConf

__all__ = ["Hydra", "SourcesRegistry", "create_config_search_path"]


class FileSource(FileConfigSource):
    def file_of(self, config_path: str) -> Path:
        return Path(self.path, self._normalize_file_name(config_path))

    def header_of(self, text: str) -> dict[str, str | None]:
        """Directives in the opening comments, such as `@package`."""
        return self._get_header_dict(text)


class Loader(ConfigLoaderImpl):
    layers: list[tuple[str, Any]]  # the provider and plain values of each file of the last composition, but Hydra's

    def _compose_config_from_defaults_list(self, defaults: Any, repo: Any) -> DictConfig:
        ours = [default for default in defaults if not default.config_path.startswith("hydra/")]
        loaded = (self._load_single_config(default, repo) for default in ours)
        self.layers = [(each.provider, OmegaConf.to_container(each.config)) for each in loaded]
        return super()._compose_config_from_defaults_list(defaults, repo)
