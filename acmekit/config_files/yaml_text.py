"""Loads YAML with its anchors, merge keys and tags, but leaves each untagged value as text."""

from collections.abc import Callable, Iterator
from typing import Any, NoReturn

import yaml

_STANDARD = "tag:yaml.org,2002:"
_MERGE = _STANDARD + "merge"
_UNTAGGED = "untagged"


class Quoted(str):
    """Text that was in quotes or tagged as text, and so must not be taken for a number or a boolean."""


class _Loader(yaml.SafeLoader):
    """PyYAML's safe loader without its guesses at types. It remembers which nodes have an anchor."""

    def __init__(self, text: str) -> None:
        super().__init__(text)
        self.anchored: set[yaml.Node] = set()

    def resolve(self, kind: type[yaml.Node], value: str | None, implicit: Any) -> str:
        """The tag of a node that has none. Of the guesses at a scalar's, only that of the merge key is kept."""
        tag = super().resolve(kind, value, implicit)
        return _UNTAGGED if kind is yaml.ScalarNode and tag != _MERGE else tag

    def compose_node(self, parent: Any, index: Any) -> Any:
        """The next node."""
        anchor = self.peek_event().anchor
        node = super().compose_node(parent, index)
        if anchor is not None and node is not None:
            self.anchored.add(node)
        return node


def _untagged(loader: _Loader, node: yaml.ScalarNode) -> str | None:
    return Quoted(node.value) if node.style else node.value or None


def _tagged(loader: _Loader, node: yaml.Node) -> object:
    try:
        return yaml.SafeLoader.yaml_constructors[node.tag](loader, node)
    except (ValueError, LookupError):
        raise ValueError(f"{node.value!r:.40} in line {_line(node)} is no {_tag(node)}.") from None


def _mapping(loader: _Loader, node: yaml.MappingNode) -> dict[str, object]:
    pairs = loader.construct_mapping(node, deep=True).items()
    return {key if isinstance(key, Quoted) else str(key): value for key, value in pairs}


def _unknown(loader: _Loader, node: yaml.Node) -> NoReturn:
    raise ValueError(f"the tag {_tag(node)} in line {_line(node)} is not supported. Write the value out.")


def _text(loader: _Loader, node: yaml.ScalarNode) -> Quoted:
    return Quoted(loader.construct_scalar(node))


def _sequence(loader: _Loader, node: yaml.SequenceNode) -> list[object]:
    return loader.construct_sequence(node, deep=True)


_Loader.yaml_constructors = {
    None: _unknown,
    _UNTAGGED: _untagged,
    _STANDARD + "str": _text,
    _STANDARD + "bool": _tagged,
    _STANDARD + "int": _tagged,
    _STANDARD + "float": _tagged,
    _STANDARD + "null": _tagged,
    _STANDARD + "seq": _sequence,
    _STANDARD + "python/tuple": _sequence,
    _STANDARD + "map": _mapping,
}


def load(text: str, max_depth: int, max_values: int, may_drop: Callable[[str], bool] = lambda key: False) -> Any:
    """A document as dictionaries, lists and text. An empty value is None, and a tagged one has its tag's type.

    Args:
        text: The document.
        max_depth: Deeper nesting raises `RecursionError`.
        max_values: The most values that its aliases may expand to.
        may_drop: Whether a top-level section of this name is left out when it is only there for its anchors.
    """
    _require_shallow(text, max_depth)
    loader = _Loader(text)
    root = loader.get_single_node()
    if root is None:
        return None
    for count, node in enumerate(_expanded(root)):  # Before PyYAML copies anything for a merge.
        if count > max_values:
            raise ValueError(f"its aliases expand to more than {max_values:,} values")
        _require_unique_keys(node)
    if isinstance(root, yaml.MappingNode):
        _drop_templates(root, loader.anchored, may_drop)
    return loader.construct_document(root)


def _expanded(node: yaml.Node) -> Iterator[yaml.Node]:
    """A node and all within it, with each alias followed as often as it occurs."""
    yield node
    for child in _children(node):
        yield from _expanded(child)


def _children(node: yaml.Node) -> list[yaml.Node]:
    if isinstance(node, yaml.MappingNode):
        return [value for _, value in node.value]
    return node.value if isinstance(node, yaml.SequenceNode) else []


def _require_unique_keys(node: yaml.Node) -> None:
    if not isinstance(node, yaml.MappingNode):
        return
    seen = set()
    for key, _ in node.value:
        if not isinstance(key, yaml.ScalarNode):
            raise ValueError(f"the name in line {_line(key)} is not text.")
        if key.value in seen and key.tag != _MERGE:
            raise ValueError(f"{key.value} is set twice. Keep one.")
        seen.add(key.value)


def _drop_templates(root: yaml.MappingNode, anchored: set[yaml.Node], may_drop: Callable[[str], bool]) -> None:
    """Removes the sections that only hold anchors, if the rest uses any. If not, they were meant to take effect."""

    def is_template(key: yaml.Node, value: yaml.Node) -> bool:
        if key.tag == _MERGE or not may_drop(key.value):
            return False
        if isinstance(value, yaml.MappingNode):
            return value in anchored or anchored.issuperset(_children(value))
        # A list of plain values is a setting, whether or not it has an anchor.
        return bool(_children(value)) and all(child in anchored and _children(child) for child in _children(value))

    rest = [(key, value) for key, value in root.value if not is_template(key, value)]
    if any(node in anchored for _, value in rest for node in _expanded(value)):
        root.value = rest


def _require_shallow(text: str, max_depth: int) -> None:
    """Checks the depth on the parser's events, before anything recurses into the document."""
    depth = 0
    for event in yaml.parse(text, yaml.BaseLoader):
        if isinstance(event, yaml.CollectionStartEvent):
            depth += 1
        elif isinstance(event, yaml.CollectionEndEvent):
            depth -= 1
        if depth > max_depth:
            raise RecursionError


def _line(node: yaml.Node) -> int:
    return node.start_mark.line + 1


def _tag(node: yaml.Node) -> str:
    return node.tag.replace(_STANDARD, "!!")
