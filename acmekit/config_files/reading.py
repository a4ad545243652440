"""Reads settings from YAML, TOML or JSON.

Values stay as text where the format would guess, so that YAML's `1e-3` (a string there), `010` and `no` mean what
the setting's type says.
"""

import codecs
import contextlib
import json
import math
import re
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import yaml

from acmekit import foreign_names
from acmekit.config_files import yaml_text
from acmekit.config_files.yaml_text import Quoted
from acmekit.errors import UsageError

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib

MAX_BYTES = 256 * 1024
MAX_DEPTH = 16
_ENVIRONMENT_SECTION = "env_arg"
_WORDS: dict[str, object] = {
    **dict.fromkeys(("true", "yes", "on"), True),
    **dict.fromkeys(("false", "no", "off"), False),
    **dict.fromkeys(("none", "null", "~"), None),
    **dict.fromkeys((".inf", "+.inf"), math.inf),
    "-.inf": -math.inf,
    ".nan": math.nan,
}


def read_settings(path: Path) -> dict[str, Any]:
    """The settings in a config file, by names in lower case with underscores. The file's ending gives its format."""
    readers: dict[str, Callable[[str], object]] = {
        ".yaml": _parse_yaml_file,
        ".yml": _parse_yaml_file,
        ".toml": tomllib.loads,
        ".json": _parse_json,
    }
    reader = readers.get(path.suffix.lower())
    if reader is None:
        raise UsageError(f"cannot tell the format of {path}.\nIts name must end in .yaml, .toml or .json.")
    try:
        text = _read_text(path).replace("\N{NO-BREAK SPACE}", " ")  # As pasted from a web page.
        if text.lstrip().startswith("```"):
            raise ValueError("it starts with a Markdown fence. Remove the ``` lines.")
        content = reader(text) if text.strip() else None
        _require_shallow(content)
        if content is None:
            return {}
        if not isinstance(content, dict):
            raise ValueError("it must hold names and values, such as batch_size: 64")
        _require_no_sections(content)
        return _unique([(_setting_name(key), value) for key, value in content.items()])
    except OSError as error:
        raise UsageError(f"cannot read {path}: {error.strerror}.") from None
    except RecursionError:
        raise UsageError(f"cannot read {path}: it is nested more than {MAX_DEPTH} deep.") from None
    except (ValueError, yaml.YAMLError) as error:
        reason = " ".join(str(error).split())
        raise UsageError(f"cannot read {path}: {reason[:400]}") from None


def _setting_name(key: object) -> str:
    return str(key).strip().lower().replace("-", "_")


def _require_no_sections(content: dict[str, Any]) -> None:
    """Refuses settings under headings. A heading that is another library's setting gets its own hint later."""
    sections = []
    for key, value in content.items():
        name = _setting_name(key)
        if isinstance(value, dict) and name != _ENVIRONMENT_SECTION and not foreign_names.without_counterpart(name):
            sections.append(key)
    if sections:
        shown = ", ".join(f"{key:.40}" for key in sections[:3]) + (", ..." if len(sections) > 3 else "")
        raise ValueError(
            f"it has sections ({shown}), as RL Zoo's files have one for each environment, but acmekit reads one flat "
            "list of settings. Move those that you want to the top level; only env_arg is a section."
        )


def _read_text(path: Path) -> str:
    with open(path, "rb") as file:
        content = file.read(MAX_BYTES + 1)
    if len(content) > MAX_BYTES:
        raise ValueError(f"it is larger than the limit of {MAX_BYTES // 1024} KiB")
    try:
        is_utf16 = content.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
        text = content.decode("utf-16" if is_utf16 else "utf-8-sig")
        return re.sub(r"\r\n?", "\n", text)
    except UnicodeDecodeError:
        raise ValueError("it is not UTF-8 text. Save it as UTF-8.") from None


def _parse_json(text: str) -> object:
    return json.loads(text, object_pairs_hook=_unique)


def parse_yaml(text: str) -> Any:
    """A YAML document as dictionaries, lists and text, with no guess at other types. An empty value is None."""
    return yaml_text.load(text, MAX_DEPTH, MAX_BYTES)


def _parse_yaml_file(text: str) -> Any:
    """As `parse_yaml`, without the sections that are there only for their anchors."""
    return yaml_text.load(text, MAX_DEPTH, MAX_BYTES, lambda key: _setting_name(key) != _ENVIRONMENT_SECTION)


def guess_type(value: object) -> Any:
    """The value with each piece of unquoted text read as a boolean, None or a number, where it looks like one.

    This is for an environment's arguments, which have no declared type.
    """
    if isinstance(value, dict):
        return {_plain_key(key): guess_type(child) for key, child in value.items()}
    if isinstance(value, list):
        return [guess_type(child) for child in value]
    if isinstance(value, Quoted):
        return str(value)
    if not isinstance(value, str):
        return value
    if value.lower() in _WORDS:
        return _WORDS[value.lower()]
    with contextlib.suppress(ValueError):
        return int(value)
    with contextlib.suppress(ValueError):
        return int(value, 0)  # As in 0xff.
    with contextlib.suppress(ValueError):
        return float(value)
    return value


def _plain_key(key: object) -> object:
    """A mapping's key, which must be text since config.json can hold no other, and `eval` must get the same."""
    if isinstance(key, Quoted):
        return str(key)
    if isinstance(key, str) and re.fullmatch(r"[-+]?[\d.]+", key):
        raise UsageError(
            f"an environment's argument can have only text as a key, but one has the number {key:.40}.\n"
            "Put it in quotes if text is meant. For a number, write a factory of your own."
        )
    return key


def _unique(pairs: list[tuple[str, object]]) -> dict[str, object]:
    """The pairs as a dictionary. Raises `ValueError` for a key that comes twice."""
    result: dict[str, object] = {}
    for key, value in pairs:
        if key in result:
            raise ValueError(f"{key} is set twice. Keep one.")
        result[key] = value
    return result


def _require_shallow(value: object, depth: int = 0) -> None:
    if depth > MAX_DEPTH:
        raise RecursionError
    if isinstance(value, dict):
        value = list(value.values())
    if isinstance(value, list):
        for child in value:
            _require_shallow(child, depth + 1)
