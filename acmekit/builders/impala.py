"""IMPALA (Espeholt et al., 2018)."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, ClassVar, Literal

import jax
import jax.numpy as jnp
import numpy as np

from acmekit import replay, specs
from acmekit.actors import Policy, PolicyInput, sequence_policy
from acmekit.adders import SequenceAdder
from acmekit.builders.base import Builder
from acmekit.builders.config import MAX_TABLE_SIZE, LearnerConfig
from acmekit.builders.sequences import MAX_SEQUENCE_LENGTH, initial_weights, require_period, reward_part
from acmekit.errors import UsageError
from acmekit.learners import Losses, Part, impala
from acmekit.networks import SequenceNetworks, action_mask, make_impala_networks, mask_logits
from acmekit.networks.base import check_action_mask
from acmekit.networks.distributions import from_logits, num_logits, to_bounds
from acmekit.settings import setting
from acmekit.specs import EnvironmentSpec
from acmekit.types import Nest


@dataclasses.dataclass(frozen=True, kw_only=True)
class IMPALAConfig(LearnerConfig):
    """An item is an unroll."""

    when_unrecorded: ClassVar = {"adam_momentum_decay": 0.9, "adam_variance_decay": 0.999, "adam_eps": 1e-8}
    """What a run was trained with if its config.json lacks these."""

    batch_size: int = 16
    learning_rate: float = 2e-3
    max_gradient_norm: float | None = 1.0
    sequence_length: int = setting(
        20, "Rows of an unroll: its steps and the observation after them.", minimum=2, maximum=MAX_SEQUENCE_LENGTH
    )
    sequence_period: int | None = setting(None, "Steps between unrolls. With none, sequence_length − 1.", minimum=1)
    max_queue_size: int | None = setting(
        None, "Unrolls that the table holds. With none, four batches.", minimum=1, maximum=MAX_TABLE_SIZE
    )
    samples_per_insert: float | None = setting(
        1.0, "The share of unrolls that are learned from. 0 or none lifts the limit.", minimum=0, maximum=1
    )
    adam_momentum_decay: float = setting(0.0, "Adam's β₁. Momentum adds to the lag.", minimum=0, maximum=0.999)
    adam_variance_decay: float = setting(0.99, "Adam's β₂.", minimum=0, maximum=0.99999)
    adam_eps: float = setting(1e-3, "Adam's ε. It keeps steps small once the gradients have become so.", above=0)
    baseline_cost: float = setting(0.5, "The weight of the value loss.", minimum=0)
    entropy_cost: float = setting(0.01, "The weight of the entropy bonus.", minimum=0)
    vtrace_lambda: float = setting(0.95, "Shortens V-trace's traces, as λ does in TD(λ).", minimum=0, maximum=1)
    max_rho: float = setting(1.0, "V-trace's limit on the importance ratio.", above=0)
    reward_scale: float = setting(1.0, "Multiplies rewards in the loss.", above=0)
    max_abs_reward: float | None = setting(
        None, "Clip each reward to this in the loss. Scores stay unclipped.", above=0
    )
    recurrent: bool = setting(False, "Give the default network an LSTM.")
    lstm_size: int = setting(64, "Units of that LSTM.", minimum=1, maximum=2**14)
    shared_torso: bool = setting(False, "The policy and the value share the default network's hidden layers.")
    cnn: Literal["nature", "resnet"] = setting("nature", "The default network's torso for images.")

    def __post_init__(self) -> None:
        super().__post_init__()
        require_period(self.sequence_period, self.sequence_length - 1, "sequence_length − 1")


class IMPALABuilder(Builder):
    """IMPALA (Espeholt et al., 2018).

    `table_extensions` returns fresh Reverb table extensions on each call, as two tables cannot share one.
    """

    config: IMPALAConfig
    config_class = IMPALAConfig
    action_kinds = ("Discrete", "MultiDiscrete", "Box")
    default_num_envs = 16

    def __init__(
        self, config: IMPALAConfig | None = None, table_extensions: Callable[[], Sequence[Any]] | None = None
    ) -> None:
        super().__init__(config)
        if table_extensions is not None and not callable(table_extensions):
            raise UsageError("table_extensions must be a function that returns the extensions, as in lambda: [...].")
        self.table_extensions = table_extensions

    def check_environment(self, environment_spec: EnvironmentSpec) -> None:
        if specs.action_kind(environment_spec.actions) != "Box":
            check_action_mask(environment_spec.observations, num_logits(environment_spec.actions))
        elif action_mask(environment_spec.observations) is not None:
            raise UsageError(
                "the observation has an action_mask, but Box actions cannot be masked.\nRename that entry."
            )
        else:
            specs.require_finite_bounds(environment_spec.actions)

    def make_replay_tables(self, environment_spec: EnvironmentSpec, policy: Any = None) -> list["replay.Table"]:
        """One shallow table, from which each unroll is drawn at most once."""
        config, extras_spec = self.config, self.extras_spec(environment_spec, policy)
        size = config.max_queue_size or 4 * config.batch_size * config.num_sgd_steps_per_step
        limiter = replay.rate_limiters.MinSize(1)
        if ratio := config.samples_per_insert:
            # One batch either way; but actors wait rather than overflow a table that is smaller than that.
            high = min(ratio + config.batch_size, size)
            limiter = replay.rate_limiters.SampleToInsertRatio(
                ratio, 1, (min(ratio - config.batch_size, high - 2), high)
            )
        return [
            replay.Table(
                name=config.replay_table_name,
                sampler=replay.selectors.Uniform(),
                remover=replay.selectors.Fifo(),
                max_size=size,
                max_times_sampled=1,
                rate_limiter=limiter,
                extensions=self.table_extensions() if self.table_extensions else (),
                signature=SequenceAdder.signature(environment_spec, extras_spec, config.sequence_length),
            )
        ]

    def make_adder(
        self, replay_client: Any, environment_spec: EnvironmentSpec | None = None, policy: Any = None
    ) -> SequenceAdder:
        config = self.config
        return SequenceAdder(replay_client, config.sequence_length, config.sequence_period, config.replay_table_name)

    def make_networks(self, environment_spec: EnvironmentSpec) -> SequenceNetworks:
        config = self.config
        lstm_size = config.lstm_size if config.recurrent else None
        return make_impala_networks(environment_spec, config.hidden_sizes, lstm_size, config.shared_torso, config.cnn)

    def make_policy(
        self, networks: SequenceNetworks, environment_spec: EnvironmentSpec, evaluation: bool = False
    ) -> Policy:
        spec = environment_spec.actions
        is_box, size = specs.action_kind(spec) == "Box", num_logits(spec)

        def choose(outputs: Any, inputs: PolicyInput, key: jax.Array) -> tuple[jax.Array, dict[str, Nest]]:
            logits = mask_logits(outputs[0], action_mask(inputs.observation))
            sample = from_logits(spec, logits).mode() if evaluation else from_logits(spec, logits).sample(key)
            extras = {"logits": logits, "learner_steps": jnp.full(len(logits), inputs.learner_steps)}
            return (to_bounds(spec, sample), extras | {"unclipped_action": sample}) if is_box else (sample, extras)

        shapes = {"logits": (size,), "learner_steps": ()} | ({"unclipped_action": (size // 2,)} if is_box else {})
        extras_spec = {name: specs.Array(shape, np.float32) for name, shape in shapes.items()}
        return sequence_policy(networks, environment_spec, "network", choose, extras_spec)

    def make_parts(
        self, random_key: jax.Array, networks: SequenceNetworks, environment_spec: EnvironmentSpec
    ) -> dict[str, Part]:
        params = initial_weights(random_key, networks, environment_spec, [(num_logits(environment_spec.actions),), ()])
        config = self.config
        optimizer = config.optimizer(b1=config.adam_momentum_decay, b2=config.adam_variance_decay, eps=config.adam_eps)
        return {"network": Part(params, optimizer, acts=True), **reward_part(networks)}

    def make_loss(self, networks: SequenceNetworks, environment_spec: EnvironmentSpec) -> Losses:
        return impala.make_loss(networks, self.config, environment_spec)
