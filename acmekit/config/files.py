"""Settings as text: config files in YAML, TOML or JSON, `--env-arg KEY=VALUE`, and `module:Name(key=value)`.

YAML's values stay as text, so that `1e-3` (a string there), `010` and `no` mean what the setting's type says. Only an
environment's arguments have no declared type, and theirs follows from their spelling.
"""

import ast
import contextlib
import functools
import json
import math
import re
import sys
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

import yaml

from acmekit import foreign_names, references
from acmekit.errors import UsageError

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib

MAX_SIZE = 256 * 1024
"""The most characters of a file, and the most values that its YAML aliases may expand to."""
MAX_DEPTH = 16
MAX_CALL_LENGTH = 10_000

_TAG = "tag:yaml.org,2002:"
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
    parse = _PARSERS.get(path.suffix.lower())
    if parse is None:
        raise UsageError(f"cannot tell the format of {path}.\nIts name must end in .yaml, .toml or .json.")
    try:
        with open(path, encoding="utf-8-sig") as file:
            text = file.read(MAX_SIZE + 1)
        if len(text) > MAX_SIZE:
            raise ValueError(f"it is larger than the limit of {MAX_SIZE // 1024} KiB")
        if text.lstrip().startswith("```"):
            raise ValueError("it starts with a Markdown fence. Remove the ``` lines.")
        text = text.replace("\N{NO-BREAK SPACE}", " ")  # Pasted from a web page, it would not count as indentation.
        values = _flat_settings(parse(text) if text.strip() else None)
    except OSError as error:
        raise UsageError(f"cannot read {path}: {error.strerror}.") from None
    except UnicodeDecodeError:
        raise UsageError(f"cannot read {path}: it is not UTF-8 text.\nSave it as UTF-8.") from None
    except RecursionError:
        raise UsageError(f"cannot read {path}: it is nested more than {MAX_DEPTH} deep.") from None
    except (ValueError, yaml.YAMLError) as error:
        raise UsageError(f"cannot read {path}: {' '.join(str(error).split()):.400}") from None
    if parse is _parse_yaml_file and "env_arg" in values:
        values["env_arg"] = typed_by_spelling(values["env_arg"])
    return values


def _flat_settings(content: object) -> dict[str, Any]:
    if content is None:
        return {}
    if not isinstance(content, dict):
        raise ValueError("it must hold names and values, such as batch_size: 64")
    _require_shallow(content)
    # A heading that is another library's setting, such as policy_kwargs, gets its own hint later.
    sections = [
        str(key)[:40]
        for key, value in content.items()
        if isinstance(value, dict) and _name(key) != "env_arg" and not foreign_names.without_counterpart(_name(key))
    ]
    if sections:
        shown = ", ".join(sections[:3]) + (", ..." if len(sections) > 3 else "")
        raise ValueError(
            f"it has sections ({shown}), as RL Zoo's files have one for each environment, but acmekit reads one flat "
            "list of settings. Move those that you want to the top level; only env_arg is a section."
        )
    return _unique((_name(key), value) for key, value in content.items())


def _name(key: object) -> str:
    return str(key).strip().lower().replace("-", "_")


def _unique(pairs: Iterable[tuple[str, object]]) -> dict[str, object]:
    result: dict[str, object] = {}
    for key, value in pairs:
        if key in result:
            raise ValueError(f"{key} is set twice. Keep one.")
        result[key] = value
    return result


def _require_shallow(value: object, depth: int = 0) -> None:
    if depth > MAX_DEPTH:
        raise RecursionError
    if isinstance(value, dict | list):
        for child in value.values() if isinstance(value, dict) else value:
            _require_shallow(child, depth + 1)


class _Quoted(str):
    """YAML text that was in quotes or tagged `!!str`, and so is no number or boolean however it is spelled."""


class _YamlLoader(yaml.SafeLoader):
    """PyYAML's safe loader without its guesses at types. It remembers which nodes have an anchor."""

    def __init__(self, text: str) -> None:
        super().__init__(text)
        self.anchored: set[yaml.Node] = set()

    def compose_node(self, parent: Any, index: Any) -> yaml.Node:
        """The next node."""
        has_anchor = self.peek_event().anchor is not None
        node = super().compose_node(parent, index)
        if has_anchor:
            self.anchored.add(node)
        return node

    def construct_quoted(self, node: yaml.ScalarNode) -> _Quoted:
        """Text in quotes."""
        return _Quoted(self.construct_scalar(node))

    def construct_tuple(self, node: yaml.SequenceNode) -> list[object]:
        """A tuple as `yaml.dump` writes it."""
        return self.construct_sequence(node, deep=True)


_YamlLoader.yaml_implicit_resolvers = {}
_YamlLoader.add_implicit_resolver(_TAG + "merge", re.compile("<<$"), ["<"])
_YamlLoader.add_implicit_resolver("unquoted", re.compile(""), None)
_YamlLoader.add_constructor("unquoted", lambda loader, node: node.value or None)
_YamlLoader.add_constructor(_TAG + "str", _YamlLoader.construct_quoted)
_YamlLoader.add_constructor(_TAG + "python/tuple", _YamlLoader.construct_tuple)


def _parse_yaml(text: str, drop_templates: bool = False) -> Any:
    """A YAML document as dictionaries, lists and text. An empty value is None, and a tagged one has its tag's type."""
    loader = _YamlLoader(text)
    root = loader.get_single_node()
    if root is None:
        return None
    for count, node in enumerate(_expanded(root)):  # Before PyYAML copies anything for a merge.
        if count > MAX_SIZE:
            raise ValueError(f"its aliases expand to more than {MAX_SIZE:,} values")
        if isinstance(node, yaml.MappingNode):  # PyYAML would let the last of two equal keys win.
            _unique((str(key.value), None) for key, _ in node.value if key.tag != _TAG + "merge")
    if drop_templates and isinstance(root, yaml.MappingNode):
        _drop_templates(root, loader.anchored)
    try:
        return loader.construct_document(root)
    except (LookupError, AttributeError):  # What PyYAML raises for `!!bool maybe`.
        raise ValueError("a value does not suit its tag") from None


def _expanded(node: yaml.Node, depth: int = 0) -> Iterator[yaml.Node]:
    """A node and all within it, with each alias followed as often as it occurs."""
    if depth > 2 * MAX_DEPTH:  # A merge key adds a level here, and none to the result.
        raise RecursionError
    yield node
    for child in _children(node):
        yield from _expanded(child, depth + 1)


def _children(node: yaml.Node) -> list[yaml.Node]:
    if isinstance(node, yaml.MappingNode):
        return [value for _, value in node.value]
    return node.value if isinstance(node, yaml.SequenceNode) else []


def _drop_templates(root: yaml.MappingNode, anchored: set[yaml.Node]) -> None:
    """Removes the sections that only hold anchors, if the rest uses any. If not, they were meant to take effect."""
    rest = []
    for key, value in root.value:
        is_section = isinstance(value, yaml.MappingNode) and _name(key.value) not in ("<<", "env_arg")
        if not (is_section and (value in anchored or anchored.issuperset(_children(value)))):
            rest.append((key, value))
    if any(node in anchored for _, value in rest for node in _expanded(value)):
        root.value = rest


_parse_yaml_file = functools.partial(_parse_yaml, drop_templates=True)
_PARSERS: dict[str, Callable[[str], object]] = {
    ".yaml": _parse_yaml_file,
    ".yml": _parse_yaml_file,
    ".toml": tomllib.loads,
    ".json": functools.partial(json.loads, object_pairs_hook=_unique),
}


def typed_by_spelling(value: object) -> Any:
    """The value with each piece of unquoted text read as a boolean, None or a number, where it is spelled as one."""
    if isinstance(value, dict):
        return {_text_key(key): typed_by_spelling(child) for key, child in value.items()}
    if isinstance(value, list):
        return [typed_by_spelling(child) for child in value]
    if isinstance(value, _Quoted):
        return str(value)
    if not isinstance(value, str):
        return value
    if value.lower() in _WORDS:
        return _WORDS[value.lower()]
    for as_number in (int, functools.partial(int, base=0), float):  # Base 0 reads 0xff, but refuses 010.
        with contextlib.suppress(ValueError):
            return as_number(value)
    return value


def _text_key(key: object) -> str:
    """A mapping's key, which must be text since config.json can hold no other, and `eval` must get the same."""
    if not isinstance(key, _Quoted) and re.fullmatch(r"[-+]?[\d.]+", str(key)):
        raise UsageError(
            f"an environment's argument can have only text as a key, but one has the number {key!s:.40}.\n"
            "Put it in quotes if text is meant. For a number, write a factory of your own."
        )
    return str(key)


def environment_argument(text: str) -> tuple[str, object]:
    """The name and the value in `--env-arg KEY=VALUE`. A value in brackets or quotes is YAML."""
    key, equals, value = text.partition("=")
    if not (equals and key.strip()):
        raise UsageError(f"--env-arg takes KEY=VALUE, but it was given {text!r}.")
    value = value.strip()
    if value.startswith("(") and value.endswith(")"):
        value = f"[{value[1:-1]}]"
    try:
        parsed = _parse_yaml(value) if value.startswith(("[", "{", "'", '"')) else value
        _require_shallow(parsed)
    except (ValueError, RecursionError, yaml.YAMLError):
        raise UsageError(f"cannot read the value of --env-arg {text!r:.80}.\nCheck its brackets and quotes.") from None
    return key.strip(), typed_by_spelling(parsed)


def import_call(text: str, what: str) -> Callable[..., Any]:
    """Imports the function or class that the text names, and returns it as a partial if the text has arguments.

    Args:
        text: `package.module:name` or `file.py:name`, and perhaps named arguments in brackets.
        what: What an error message calls it.
    """
    if len(text) > MAX_CALL_LENGTH:
        raise UsageError(
            f"the {what} has over {MAX_CALL_LENGTH:,} characters.\nPut its arguments into a function of yours."
        )
    where, colon, rest = text.strip().partition(":")
    name, bracket, arguments = rest.partition("(")
    if not (where and colon and name.strip().isidentifier()):
        raise UsageError(
            f"cannot read the {what} {text!r:.120}.\n"
            "Write package.module:name or file.py:name, and with arguments 'module:name(key=value, ...)' in quotes."
        )
    function = references.resolve(f"{where}:{name.strip()}")
    if not callable(function):
        raise UsageError(f"the {what} {where}:{name} is {function!r:.80}.\nName a function or a class.")
    try:
        keywords = _keywords(bracket + arguments) if bracket else {}
    except (SyntaxError, ValueError, TypeError, RecursionError, MemoryError):
        raise UsageError(
            f"cannot read the arguments of the {what} {text!r:.120}.\n"
            f"Name each one, and give it a number, text in quotes or a list of these, as in {name}(size=4, mode='rgb')."
        ) from None
    return functools.partial(function, **keywords) if keywords else function


def _keywords(bracketed: str) -> dict[str, object]:
    """The arguments in `(key=value, ...)`. Nothing is run. A bare word is read as after --env-arg."""
    call = ast.parse(f"function{bracketed}", mode="eval").body
    if not (isinstance(call, ast.Call) and isinstance(call.func, ast.Name)) or call.args:
        raise ValueError(bracketed)
    keywords = {}
    for keyword in call.keywords:
        if keyword.arg is None or keyword.arg in keywords:
            raise ValueError(bracketed)
        value = keyword.value
        keywords[keyword.arg] = typed_by_spelling(value.id) if isinstance(value, ast.Name) else ast.literal_eval(value)
    return keywords
