"""What the agents that learn from sequences share."""

from typing import Any

import jax
import numpy as np

from acmekit.adders import SequenceAdder
from acmekit.compiling import call_once
from acmekit.errors import UsageError
from acmekit.learners import Part
from acmekit.networks import SequenceNetworks
from acmekit.networks.base import require_output
from acmekit.specs import EnvironmentSpec
from acmekit.types import TYPICAL_REWARD, Nest

MAX_SEQUENCE_LENGTH = 10_000


def require_period(period: int | None, most: int, limit: str) -> None:
    if period is not None and period > most:
        raise UsageError(
            f"sequence_period ({period:,}) is larger than {limit} ({most:,}), so some steps would never be learned "
            "from.\nLower --sequence-period."
        )


def initial_weights(key: jax.Array, networks: SequenceNetworks, spec: EnvironmentSpec, outputs: list[Any]) -> Nest:
    """`outputs` gives the shapes of one step's outputs, which the network is checked against."""
    if not isinstance(networks, SequenceNetworks):
        raise UsageError(f"the networks must be an acmekit.networks.SequenceNetworks, not {networks!r:.80}.")
    inputs, memory = networks.example(spec)
    expected = [(1, 2, *shape) for shape in outputs] + [leaf.shape for leaf in jax.tree.leaves(memory)]
    require_output(networks.unroll, "unroll", expected, inputs, memory)
    return call_once(networks.unroll.init, key, inputs, memory)


def reward_part(networks: SequenceNetworks) -> dict[str, Part]:
    """A recurrent policy sees the previous reward. This stands in for it when a loaded policy is given none."""
    return {TYPICAL_REWARD: Part(np.float32(0), acts=True)} if networks.is_recurrent else {}


def overlapping_adder(replay_client: Any, config: Any) -> SequenceAdder:
    """Sequences with a burn-in, by default half a trace apart."""
    period = config.sequence_period or max(1, config.trace_length // 2)
    return SequenceAdder(replay_client, config.sequence_length, period, config.replay_table_name, config.burn_in_length)
