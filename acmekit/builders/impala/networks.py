"""IMPALA's network."""

import functools
from collections.abc import Sequence

import jax
import jax.numpy as jnp

from acmekit import specs
from acmekit.networks.base import as_network
from acmekit.networks.distributions import logits_head
from acmekit.networks.recurrent import SequenceNetworks, StepInputs, lstm, lstm_memory, over_time, with_history
from acmekit.networks.torsos import encode, head, mlp
from acmekit.types import Nest


def make_impala_networks(
    spec: specs.EnvironmentSpec,
    hidden_sizes: Sequence[int] = (64, 64),
    lstm_size: int | None = None,
    shared_torso: bool = False,
    cnn: str = "nature",
    *,
    normalise: bool = True,
) -> SequenceNetworks:
    """IMPALA's default network, whose outputs are the logits and the value.

    A Box's logits are means, then log standard deviations.

    Args:
        spec: The environment's spec.
        hidden_sizes: The widths of the hidden layers. An LSTM comes after the first.
        lstm_size: The units of the LSTM. With None, the network is feed-forward.
        shared_torso: Whether both outputs share the hidden layers. The CNN and the LSTM always serve both.
        cnn: The torso for images. See `encode`.
        normalise: Whether observations are normalised.
    """

    def unroll(inputs: StepInputs, memory: Nest) -> tuple[tuple[jax.Array, jax.Array], Nest]:
        features = over_time(
            functools.partial(encode, spec.observations, cnn=cnn, normalise=normalise), inputs.observation
        )
        sizes = hidden_sizes
        if lstm_size:
            features = mlp(features, sizes[:1], layer_norm=True)
            sizes = sizes[1:]
            lstm_outputs, memory = lstm(with_history(spec.actions, features, inputs), memory, inputs.active)
            features = jnp.concatenate([lstm_outputs, features], axis=-1)
        policy_features = mlp(features, sizes)
        value_features = policy_features if shared_torso else mlp(features, sizes)
        value = head(value_features, 1, "value")[..., 0]
        return (logits_head(spec.actions, policy_features), value), memory

    return SequenceNetworks(as_network(unroll), lstm_memory(lstm_size) if lstm_size else ())
