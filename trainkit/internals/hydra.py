"""Hydra's private classes. They are the reason for the pin below Hydra 1.4."""

import copy
from pathlib import Path
from typing import Any

from hydra._internal.config_loader_impl import ConfigLoaderImpl
from hydra._internal.core_plugins.file_config_source import FileConfigSource
from hydra._internal.hydra import Hydra
from hydra._internal.sources_registry import SourcesRegistry
from hydra._internal.utils import create_config_search_path
from hydra.plugins.config_source import ConfigResult
from omegaconf import DictConfig

__all__ = ["Hydra", "SourcesRegistry", "create_config_search_path"]


class FileSource(FileConfigSource):
    def file_of(self, config_path: str) -> Path:
        return Path(self.path, self._normalize_file_name(config_path))

    def header_of(self, text: str) -> dict[str, str | None]:
        """Directives in the opening comments, such as `@package`."""
        return self._get_header_dict(text)


class Loader(ConfigLoaderImpl):
    layers: list[ConfigResult]  # the files of the last composition, in order, without Hydra's own

    def _compose_config_from_defaults_list(self, defaults: Any, repo: Any) -> DictConfig:
        ours = [default for default in defaults if not default.config_path.startswith("hydra/")]
        self.layers = [copy.deepcopy(self._load_single_config(default, repo)) for default in ours]
        return super()._compose_config_from_defaults_list(defaults, repo)
