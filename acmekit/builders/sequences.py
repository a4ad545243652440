"""What the agents that learn from sequences share."""

import jax
import numpy as np

from acmekit import replay
from acmekit.adders import SequenceAdder
from acmekit.compiling import call_once
from acmekit.errors import UsageError
from acmekit.learners import Part
from acmekit.networks import SequenceNetworks
from acmekit.networks.base import require_output
from acmekit.specs import EnvironmentSpec
from acmekit.types import TYPICAL_REWARD, Nest

MAX_SEQUENCE_LENGTH = 10_000


class OverlappingSequences:
    """A base for the config of an agent whose sequences overlap and start with a burn-in.

    It is no dataclass: each config declares these settings itself, with its own defaults, help and order.
    """

    burn_in_length: int
    trace_length: int
    sequence_period: int | None

    @property
    def sequence_length(self) -> int:
        """The rows of a sequence: the burn-in, the trace, and the observation after them."""
        return self.burn_in_length + self.trace_length + 1

    @property
    def steps_between_sequences(self) -> int:
        """`sequence_period`, or without one half the trace."""
        return _period_of(self)


def _period_of(config: OverlappingSequences) -> int:
    return config.sequence_period or max(1, config.trace_length // 2)


def require_period(period: int | None, most: int, limit: str) -> None:
    """Refuses a period between sequences that is above `most`, which the message calls `limit`."""
    if period is not None and period > most:
        raise UsageError(
            f"sequence_period ({period:,}) is larger than {limit} ({most:,}), so some steps would never be learned "
            "from.\nLower --sequence-period."
        )


def initial_weights(
    key: jax.Array, networks: SequenceNetworks, spec: EnvironmentSpec, outputs: list[tuple[int, ...]]
) -> Nest:
    """A sequence network's first weights, once the shapes of its outputs have been checked.

    Args:
        key: The random key of the initialisation.
        networks: The network and its initial memory.
        spec: The environment's spec.
        outputs: The shape of each output, for one step of one environment.
    """
    if not isinstance(networks, SequenceNetworks):
        raise UsageError(f"the networks must be an acmekit.networks.SequenceNetworks, not {networks!r:.80}.")
    inputs, memory = networks.example(spec)
    expected = [(1, 2, *shape) for shape in outputs] + [leaf.shape for leaf in jax.tree.leaves(memory)]
    require_output(networks.unroll, "unroll", expected, inputs, memory)
    return call_once(networks.unroll.init, key, inputs, memory)


def reward_part(networks: SequenceNetworks) -> dict[str, Part]:
    """The part that holds the typical reward, by name. A feed-forward network needs none.

    A recurrent policy sees the previous reward. The typical one stands in when a loaded policy is given none.
    """
    return {TYPICAL_REWARD: Part(np.float32(0), acts=True)} if networks.is_recurrent else {}


def overlapping_adder(replay_client: replay.ReplayClient, config: OverlappingSequences, table: str) -> SequenceAdder:
    """An adder of sequences with a burn-in, which by default start half a trace apart."""
    period = _period_of(config)
    return SequenceAdder(replay_client, config.sequence_length, period, table, lead=config.burn_in_length)
