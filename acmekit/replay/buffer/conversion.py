"""What a user adds to a buffer, as the arrays that a client takes."""

import jax
import numpy as np
import tree

from acmekit.replay import signatures
from acmekit.trees import Nest

_PLAIN_LEAVES = (np.ndarray, np.number, np.bool_, bool, int, float)


class Converter:
    """`signatures.as_arrays` for one table, with a short cut for items of a kind that needed nothing but `asarray`."""

    def __init__(self) -> None:
        self._plain_kind: object = None

    def as_batch(self, items: Nest, declared: Nest, add_axis: bool = False) -> Nest:
        """A batch as arrays that fit the `declared` signature. With `add_axis`, `items` is a single item."""
        leaves, structure = jax.tree_util.tree_flatten(items, is_leaf=lambda node: isinstance(node, list))
        if not all(isinstance(leaf, _PLAIN_LEAVES) for leaf in leaves):
            return _convert(items, declared, add_axis)
        arrays = [np.asarray(leaf)[None] if add_axis else np.asarray(leaf) for leaf in leaves]
        batch = structure.unflatten(arrays)
        kind = structure, [array.dtype for array in arrays]
        if kind == self._plain_kind:
            return batch
        converted = _convert(items, declared, add_axis)
        # The client narrows numbers within their kind itself, but does not make signed ones unsigned.
        pairs = zip(tree.flatten(batch), tree.flatten(converted), strict=True)
        if declared is not None and all(np.can_cast(given.dtype, made.dtype, "same_kind") for given, made in pairs):
            self._plain_kind = kind
        return converted


def _convert(items: Nest, declared: Nest, add_axis: bool) -> Nest:
    arrays = signatures.as_arrays(items, declared)
    return tree.map_structure(lambda leaf: leaf[None], arrays) if add_axis else arrays
