"""Reads the built-in agents' presets from the YAML files beside their builders."""

from collections.abc import Mapping
from pathlib import Path

import yaml

Presets = Mapping[str, Mapping[str, object]]
"""Settings by environment name or pattern. The first match is used."""

# A base loader leaves every value as text, so that the setting's own type decides what `1e-3` or `no` means.
_LOADER = getattr(yaml, "CBaseLoader", yaml.BaseLoader)


def read_presets(name: str) -> Presets:
    """The presets in a file under this folder."""
    return yaml.load((Path(__file__).parent / name).read_text(encoding="utf-8"), _LOADER)


def without(presets: Presets, *names: str) -> Presets:
    """The presets with these settings left at their defaults."""
    return {
        pattern: {name: value for name, value in settings.items() if name not in names}
        for pattern, settings in presets.items()
    }
