"""Layers to call inside a Haiku function. Inputs have one leading batch axis."""

from collections.abc import Sequence

import haiku as hk
import jax
import jax.numpy as jnp
import numpy as np

from acmekit import specs
from acmekit.types import Nest

_SMALLEST_IMAGE = 8
_SMALLEST_NATURE_IMAGE = 36


def encode(spec: Nest, observation: Nest, cnn: str = "nature") -> jax.Array:
    """Any nest of observations as one float32 vector: categories one-hot, images through a CNN, the rest flat.

    Args:
        spec: The spec of one observation.
        observation: Each leaf `[batch, ...]`.
        cnn: The torso for images, "nature" or "resnet".

    Returns:
        Features, `[batch, features]`.
    """
    spec, observation = specs.without_masks((spec, observation))
    features = []
    for leaf_spec, leaf in zip(jax.tree.leaves(spec), jax.tree.leaves(observation), strict=True):
        features.append(_encode_leaf(leaf_spec, leaf, cnn).reshape(len(leaf), -1))
    return jnp.concatenate(features, axis=-1)


def _encode_leaf(spec: specs.Array, leaf: jax.Array, cnn: str) -> jax.Array:
    if isinstance(spec, specs.DiscreteArray):
        return jax.nn.one_hot(leaf, spec.num_values)
    if isinstance(spec, specs.MultiDiscreteArray):
        sizes = spec.num_values.ravel()
        place = np.repeat(np.arange(sizes.size), sizes)
        value = np.concatenate([np.arange(size) for size in sizes])
        return (leaf.reshape(len(leaf), -1)[:, place] == value).astype(jnp.float32)
    leaf = jnp.asarray(leaf, jnp.float32)
    if spec.dtype == np.uint8:
        leaf = leaf / max(1, np.max(getattr(spec, "maximum", 255)))
        leaf = leaf[..., None] if leaf.ndim == 3 else leaf
    if leaf.ndim != 4:
        return leaf
    if leaf.shape[1] < leaf.shape[3]:  # Channels first, as in a stack of frames.
        leaf = leaf.transpose(0, 2, 3, 1)
    if min(leaf.shape[1:3]) < _SMALLEST_IMAGE:
        return leaf
    return impala_resnet(leaf) if cnn == "resnet" else nature_cnn(leaf)


def nature_cnn(image: jax.Array) -> jax.Array:
    """The convolutions of Mnih et al. (2015), or one small layer for an image that they would shrink to nothing."""
    if min(image.shape[1:3]) < _SMALLEST_NATURE_IMAGE:
        return jax.nn.relu(hk.Conv2D(16, 4, 2, padding="SAME")(image))
    for channels, kernel, stride in [(32, 8, 4), (64, 4, 2), (64, 3, 1)]:
        image = jax.nn.relu(hk.Conv2D(channels, kernel, stride, padding="VALID")(image))
    return image


def impala_resnet(image: jax.Array) -> jax.Array:
    """The fifteen convolutions of Espeholt et al. (2018)."""
    for channels in (16, 32, 32):
        image = hk.max_pool(hk.Conv2D(channels, 3)(image), (1, 3, 3, 1), (1, 2, 2, 1), "SAME")
        for _ in range(2):
            inner = hk.Conv2D(channels, 3)(jax.nn.relu(image))
            image = image + hk.Conv2D(channels, 3)(jax.nn.relu(inner))
    return jax.nn.relu(image)


def mlp(features: jax.Array, sizes: Sequence[int], layer_norm: bool = False, activation: str = "relu") -> jax.Array:
    """Hidden layers. `activation` names a function of `jax.nn`, which follows each, the last one included."""
    for size in sizes:
        bound = features.shape[-1] ** -0.5  # PyTorch's start, for which published learning rates were tuned.
        start = hk.initializers.RandomUniform(-bound, bound)
        features = hk.Linear(size, w_init=start, b_init=start)(features)
        if layer_norm:
            features = hk.LayerNorm(-1, create_scale=True, create_offset=True)(features)
        features = getattr(jax.nn, activation)(features)
    return features


def head(features: jax.Array, size: int, name: str) -> jax.Array:
    """A linear output layer that starts near zero."""
    return hk.Linear(size, w_init=hk.initializers.VarianceScaling(0.01), name=name)(features)


def q_head(features: jax.Array, num_actions: int, dueling: bool) -> jax.Array:
    """Action values, optionally as a state value plus centred advantages (Wang et al., 2016)."""
    if not dueling:
        return head(features, num_actions, "q")
    outputs = head(features, 1 + num_actions, "value_and_advantages")
    value = outputs[..., :1]
    advantages = outputs[..., 1:]
    return value + advantages - advantages.mean(-1, keepdims=True)
