"""From flags to a runtime."""

from __future__ import annotations

import os
from collections.abc import Mapping
from typing import Any, TypeVar

import anvil
from anvil.config.app_dirs import AppDirs
from anvil.config.loading import load_settings
from anvil.config.settings import RUNTIME_OPTIONS, Settings

R = TypeVar("R", bound=anvil.Runtime)


def launch(flags: Mapping[str, Any]) -> tuple[anvil.Runtime, Settings]:
    return launch_as(anvil.Runtime, flags)


def launch_as(kind: type[R], flags: Mapping[str, Any]) -> tuple[R, Settings]:
    """The settings are for what the command line itself must know, which the config can set too."""
    settings = settings_of(flags)
    options = {name: value for name, value in flags.items() if name in RUNTIME_OPTIONS}
    return kind(store=not settings.no_store, **options), settings


def settings_of(flags: Mapping[str, Any]) -> Settings:
    given = {name: value for name, value in flags.items() if name in Settings.__struct_fields__}
    return load_settings(given, os.environ, AppDirs.find(os.environ).config_file)
