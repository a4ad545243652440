"""Reads settings from YAML, TOML or JSON.

Values stay as text where the format would guess, so that YAML's `1e-3` (a string there), `010` and `no` mean what
the setting's type says.
"""

import codecs
import json
import re
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import yaml

from acmekit.errors import UsageError

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib

MAX_BYTES = 256 * 1024
MAX_DEPTH = 16


def read_settings(path: Path) -> dict[str, Any]:
    """The settings in a config file, by names in lower case with underscores. The file's ending gives its format."""
    readers: dict[str, Callable[[str], object]] = {
        ".yaml": parse_yaml,
        ".yml": parse_yaml,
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
        return _unique([(_setting_name(key), value) for key, value in content.items()])
    except OSError as error:
        raise UsageError(f"cannot read {path}: {error.strerror}.") from None
    except RecursionError:
        raise UsageError(f"cannot read {path}: it is nested more than {MAX_DEPTH} deep.") from None
    except (ValueError, yaml.YAMLError) as error:
        reason = " ".join(str(error).split())
        raise UsageError(f"cannot read {path}: {reason[:300]}") from None


def _setting_name(key: object) -> str:
    return str(key).strip().lower().replace("-", "_")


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
    _require_shallow_yaml(text)
    values_left = MAX_BYTES

    def build(node: yaml.Node) -> object:
        nonlocal values_left
        values_left -= 1
        if values_left < 0:
            raise ValueError(f"its aliases expand to more than {MAX_BYTES:,} values")
        if isinstance(node, yaml.MappingNode):
            return _unique([(str(build(key)), build(value)) for key, value in node.value])
        if isinstance(node, yaml.SequenceNode):
            return [build(child) for child in node.value]
        if getattr(node, "style", None):
            return Quoted(node.value)
        return node.value or None

    root = yaml.compose(text, yaml.BaseLoader)
    return None if root is None else build(root)


class Quoted(str):
    """Text that was in quotes in YAML, which `guess_type` therefore leaves as text."""


def guess_type(value: object) -> Any:
    """The value with each piece of unquoted text read as a boolean, None or a number, where it looks like one.

    This is for an environment's arguments, which have no declared type.
    """
    if isinstance(value, dict):
        return {key: guess_type(child) for key, child in value.items()}
    if isinstance(value, list):
        return [guess_type(child) for child in value]
    if isinstance(value, Quoted):
        return str(value)
    if not isinstance(value, str):
        return value
    words = {"true": True, "false": False, "none": None, "null": None}
    if value.lower() in words:
        return words[value.lower()]
    for kind in (int, float):
        try:
            return kind(value)
        except ValueError:
            continue
    return value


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


def _require_shallow_yaml(text: str) -> None:
    """Checks the depth on the parser's events, before anything recurses into the document."""
    depth = 0
    for event in yaml.parse(text, yaml.BaseLoader):
        if isinstance(event, yaml.CollectionStartEvent):
            depth += 1
        elif isinstance(event, yaml.CollectionEndEvent):
            depth -= 1
        if depth > MAX_DEPTH:
            raise RecursionError
