"""Reads settings from YAML, TOML or JSON.

Values stay as text where the format would guess, so that YAML's `1e-3` (a string there), `010` and `no` mean what
the setting's type says.
"""

import codecs
import json
import re
import sys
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
    """The file's settings, with names in lower case and underscores."""
    readers = {".yaml": parse_yaml, ".yml": parse_yaml, ".toml": tomllib.loads, ".json": _parse_json}
    reader: Any = readers.get(path.suffix.lower())
    if reader is None:
        raise UsageError(f"cannot tell the format of {path}.\nIts name must end in .yaml, .toml or .json.")
    try:
        text = _read_text(path).replace("\N{NO-BREAK SPACE}", " ")  # As pasted from a web page.
        if text.lstrip().startswith("```"):
            raise ValueError("it starts with a Markdown fence. Remove the ``` lines.")
        content = reader(text) if text.strip() else None
        _require_shallow(content)
        if not isinstance(content, dict | None):
            raise ValueError("it must hold names and values, such as batch_size: 64")
        return _unique([(str(key).strip().lower().replace("-", "_"), value) for key, value in (content or {}).items()])
    except OSError as error:
        raise UsageError(f"cannot read {path}: {error.strerror}.") from None
    except RecursionError:
        raise UsageError(f"cannot read {path}: it is nested more than {MAX_DEPTH} deep.") from None
    except (ValueError, yaml.YAMLError) as error:
        raise UsageError(f"cannot read {path}: {' '.join(str(error).split())[:300]}") from None


def _read_text(path: Path) -> str:
    with open(path, "rb") as file:
        content = file.read(MAX_BYTES + 1)
    if len(content) > MAX_BYTES:
        raise ValueError(f"it is larger than the limit of {MAX_BYTES // 1024} KiB")
    try:
        is_wide = content.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
        return re.sub(r"\r\n?", "\n", content.decode("utf-16" if is_wide else "utf-8-sig"))
    except UnicodeDecodeError:
        raise ValueError("it is not UTF-8 text. Save it as UTF-8.") from None


def _parse_json(text: str) -> Any:
    return json.loads(text, object_pairs_hook=_unique)


def parse_yaml(text: str) -> Any:
    """Dictionaries, lists and text. An empty value is None."""
    depth = 0
    for event in yaml.parse(text, yaml.BaseLoader):
        depth += isinstance(event, yaml.CollectionStartEvent) - isinstance(event, yaml.CollectionEndEvent)
        if depth > MAX_DEPTH:
            raise RecursionError
    budget = [MAX_BYTES]

    def build(node: yaml.Node) -> Any:
        budget[0] -= 1
        if budget[0] < 0:
            raise ValueError(f"its aliases expand to more than {MAX_BYTES:,} values")
        if isinstance(node, yaml.MappingNode):
            return _unique([(str(build(key)), build(value)) for key, value in node.value])
        if isinstance(node, yaml.SequenceNode):
            return [build(child) for child in node.value]
        return Quoted(node.value) if getattr(node, "style", None) else node.value or None

    root = yaml.compose(text, yaml.BaseLoader)
    return None if root is None else build(root)


class Quoted(str):
    """Text that was in quotes, and so is no number."""


def guess_type(value: Any) -> Any:
    """An environment's argument has no declared type, so text is read as Python would read it."""
    if isinstance(value, dict):
        return {key: guess_type(child) for key, child in value.items()}
    if isinstance(value, list):
        return [guess_type(child) for child in value]
    if type(value) is not str:
        return str(value) if isinstance(value, str) else value
    words = {"true": True, "false": False, "none": None, "null": None}
    if value.lower() in words:
        return words[value.lower()]
    for kind in (int, float):
        try:
            return kind(value)
        except ValueError:
            continue
    return value


def _unique(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    result: dict[str, Any] = {}
    for key, value in pairs:
        if key in result:
            raise ValueError(f"{key} is set twice. Keep one.")
        result[key] = value
    return result


def _require_shallow(value: Any, depth: int = 0) -> None:
    if depth > MAX_DEPTH:
        raise RecursionError
    for child in value.values() if isinstance(value, dict) else value if isinstance(value, list) else ():
        _require_shallow(child, depth + 1)
