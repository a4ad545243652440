"""IMPALA's builder."""

from collections.abc import Callable, Sequence

import jax

from acmekit import replay
from acmekit.actors import Policy
from acmekit.adders import SequenceAdder
from acmekit.builders.base import Builder, read_presets
from acmekit.builders.impala.config import IMPALAConfig
from acmekit.builders.impala.loss import make_loss
from acmekit.builders.impala.networks import make_impala_networks
from acmekit.builders.sequences import actor_critic_policy, initial_weights, typical_reward_part
from acmekit.errors import UsageError
from acmekit.learners import Losses, Part
from acmekit.networks import SequenceNetworks
from acmekit.networks.distributions import check_actions, num_logits
from acmekit.normalisers.rewards import in_own_units
from acmekit.specs import EnvironmentSpec
from acmekit.types import Nest


class IMPALABuilder(Builder[SequenceNetworks, Policy]):
    """IMPALA (Espeholt et al., 2018).

    `table_extensions` returns fresh Reverb table extensions on each call, as two tables cannot share one.
    """

    config: IMPALAConfig
    config_class = IMPALAConfig
    presets = read_presets("impala/presets.yaml")
    stochastic_policy = True
    action_kinds = ("Discrete", "MultiDiscrete", "Box")
    obeys_action_masks = True
    default_num_envs = 16

    def __init__(
        self, config: IMPALAConfig | None = None, table_extensions: Callable[[], Sequence[object]] | None = None
    ) -> None:
        super().__init__(config)
        if table_extensions is not None and not callable(table_extensions):
            raise UsageError("table_extensions must be a function that returns the extensions, as in lambda: [...].")
        self.table_extensions = table_extensions

    def check_environment(self, environment_spec: EnvironmentSpec) -> None:
        check_actions(environment_spec)

    def make_replay_tables(
        self, environment_spec: EnvironmentSpec, policy: Policy | None = None
    ) -> list["replay.Table"]:
        """One shallow table, from which each unroll is drawn at most once."""
        config = self.config
        extras_spec = self.extras_spec(environment_spec, policy)
        size = config.max_queue_size or 4 * config.batch_size * config.num_sgd_steps_per_step
        limiter = replay.rate_limiters.MinSize(1)
        if ratio := config.samples_per_insert:
            # One batch either way; but actors wait rather than overflow a table that is smaller than that.
            high = min(ratio + config.batch_size, size)
            low = min(ratio - config.batch_size, high - 2)
            limiter = replay.rate_limiters.SampleToInsertRatio(ratio, 1, (low, high))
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
        self,
        replay_client: replay.ReplayClient,
        environment_spec: EnvironmentSpec | None = None,
        policy: Policy | None = None,
    ) -> SequenceAdder:
        config = self.config
        return SequenceAdder(replay_client, config.sequence_length, config.sequence_period, config.replay_table_name)

    def make_networks(self, environment_spec: EnvironmentSpec) -> SequenceNetworks:
        config = self.config
        lstm_size = config.lstm_size if config.recurrent else None
        return make_impala_networks(
            environment_spec,
            config.hidden_sizes,
            lstm_size,
            config.shared_torso,
            config.cnn,
            normalise=config.normalise_observations,
        )

    def make_policy(
        self, networks: SequenceNetworks, environment_spec: EnvironmentSpec, evaluation: bool = False
    ) -> Policy:
        """Samples of the policy or, in evaluation, its mode. It records the logits, which V-trace needs."""

        def value_in_own_units(params: Nest, value: jax.Array) -> jax.Array:
            return in_own_units(params, value / self.config.reward_scale, self.config.discount)

        return actor_critic_policy(networks, environment_spec, evaluation, "logits", value_in_own_units)

    def make_parts(
        self, random_key: jax.Array, networks: SequenceNetworks, environment_spec: EnvironmentSpec
    ) -> dict[str, Part]:
        """The part "network" and, if that is recurrent, the typical reward."""
        config = self.config
        logits_shape = (num_logits(environment_spec.actions),)
        params = initial_weights(random_key, networks, environment_spec, [logits_shape, ()])
        optimizer = config.optimizer(b1=config.adam_momentum_decay, b2=config.adam_variance_decay, eps=config.adam_eps)
        network = Part(params, optimizer, acts=True, reward_normaliser=config.reward_normaliser())
        return {"network": network, **typical_reward_part(networks)}

    def make_loss(self, networks: SequenceNetworks, environment_spec: EnvironmentSpec) -> Losses:
        return make_loss(networks, self.config, environment_spec)
