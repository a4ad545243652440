"""DQN's builder."""

import functools

import jax
import numpy as np
from acme.types import Transition

from acmekit import replay, specs
from acmekit.actors import Policy, PolicyInput, PolicyOutput, epsilon_greedy, exploration_rate
from acmekit.actors.exploration import Repeat, repeating_epsilon_greedy
from acmekit.adders import BatchAdder, NStepAdder
from acmekit.builders.demonstrations import DemonstratedBuilder
from acmekit.builders.dqn.config import DQNConfig
from acmekit.builders.dqn.heads import make_head
from acmekit.builders.dqn.loss import QLearning
from acmekit.builders.hindsight import counting_copies, transition_adder
from acmekit.builders.preset_files import read_presets
from acmekit.compiling import call_once
from acmekit.errors import UsageError
from acmekit.learners import Losses, Part
from acmekit.networks import DQNNetworks, Network, action_mask, make_dqn_networks
from acmekit.networks.base import check_action_mask, require_output
from acmekit.networks.layers import network_key
from acmekit.normalisers.rewards import in_own_units
from acmekit.specs import EnvironmentSpec
from acmekit.types import REWARD_STATISTICS, Nest


class DQNBuilder(DemonstratedBuilder[DQNNetworks, Policy]):
    """DQN (Mnih et al., 2015), with double Q, a dueling head, n-step returns and prioritised replay."""

    config: DQNConfig
    config_class = DQNConfig
    presets = read_presets("dqn/presets.yaml")
    action_kinds = ("Discrete",)
    obeys_action_masks = True

    @property
    def uses_goals(self) -> bool:  # type: ignore[override]
        """Whether hindsight is on."""
        return self.config.hindsight

    def check_environment(self, environment_spec: EnvironmentSpec) -> None:
        """Refuses an `action_mask` that does not have one entry for each action."""
        check_action_mask(environment_spec.observations, environment_spec.actions.num_values)

    def make_replay_tables(
        self, environment_spec: EnvironmentSpec, policy: Policy | None = None
    ) -> list["replay.Table"]:
        """One prioritised table of n-step transitions."""
        config = counting_copies(self.config)
        table = replay.Table(
            name=config.replay_table_name,
            sampler=replay.selectors.Prioritized(config.priority_exponent),
            remover=replay.selectors.Fifo(),
            max_size=config.max_replay_size,
            rate_limiter=replay.ratio_limiter(config),
            signature=NStepAdder.signature(environment_spec, self.extras_spec(environment_spec, policy)),
        )
        return self.with_demonstrations(table, environment_spec)

    def make_adder(
        self,
        replay_client: replay.ReplayClient,
        environment_spec: EnvironmentSpec | None = None,
        policy: Policy | None = None,
    ) -> BatchAdder:
        """An adder of n-step transitions."""
        return transition_adder(replay_client, self.config, self.config.n_step, self.config.max_abs_reward)

    def make_networks(self, environment_spec: EnvironmentSpec) -> DQNNetworks:
        """The default Q-network."""
        config = self.config
        return make_dqn_networks(
            environment_spec,
            config.hidden_sizes,
            config.dueling,
            config.layer_norm,
            cnn=config.cnn,
            normalise=config.normalise_observations,
            per_action=None if config.value_head == "mean" else config.num_atoms,
            noise_scale=config.initial_noise_scale if config.noisy_nets else 0.0,
            streams=config.dueling_streams,
        )

    def make_policy(
        self, networks: DQNNetworks | Network, environment_spec: EnvironmentSpec, evaluation: bool = False
    ) -> Policy:
        """Epsilon-greedy on the action values, among the legal actions. In evaluation, a noisy network has no noise."""
        config = self.config
        dqn_networks = _as_networks(networks)
        head = make_head(config)
        repeats = config.epsilon_max_repeat > 1 and not evaluation

        def step(params: Nest, state: Nest, inputs: PolicyInput, key: jax.Array) -> PolicyOutput:
            epsilon = config.evaluation_epsilon if evaluation else exploration_rate(config, inputs)
            if evaluation:
                outputs = dqn_networks.q.apply(params["q"], inputs.observation)
            else:
                outputs = dqn_networks.q.sample(params["q"], network_key(key), inputs.observation)
            q_values, legal = head.values(outputs), action_mask(inputs.observation)
            if repeats:
                repeat = repeating_epsilon_greedy(key, q_values, epsilon, legal, state, config.epsilon_max_repeat)
                return PolicyOutput(repeat.action, repeat)
            return PolicyOutput(epsilon_greedy(key, q_values, epsilon, legal))

        def priorities(params: Nest, items: Transition) -> jax.Array:
            normaliser = config.reward_normaliser()
            if normaliser and REWARD_STATISTICS in params:
                items = normaliser.normalised(params[REWARD_STATISTICS], items)
            return QLearning(dqn_networks, config).first_priorities(params["q"], items)

        def shown(params: Nest, state: Nest, inputs: PolicyInput) -> dict[str, Nest]:
            outputs = dqn_networks.q.apply(params["q"], inputs.observation)
            unscale = functools.partial(in_own_units, params, discount=config.discount)
            return {"q": unscale(head.values(outputs)), **head.distribution(outputs, unscale)}

        initial_state = Repeat(np.int32(0), np.int32(0)) if repeats else ()
        return Policy(step, initial_state, priorities=priorities if config.actor_priorities else None, outputs=shown)

    def make_parts(
        self, random_key: jax.Array, networks: DQNNetworks | Network, environment_spec: EnvironmentSpec
    ) -> dict[str, Part]:
        """The part "q", whose target is a periodic copy."""
        config = self.config
        q = _as_networks(networks).q
        observation = specs.zeros(environment_spec.observations, 2)
        require_output(q, "Q", [(2, environment_spec.actions.num_values, *make_head(config).shape)], observation)
        params = call_once(q.init, random_key, observation)
        return {
            "q": Part(
                params,
                config.optimizer(),
                acts=True,
                target_period=config.target_update_period,
                reward_normaliser=config.reward_normaliser(),
            )
        }

    def make_loss(self, networks: DQNNetworks | Network, environment_spec: EnvironmentSpec) -> Losses:
        """The value head's loss against n-step targets, with importance weights."""
        return QLearning(_as_networks(networks), self.config).loss


def _as_networks(networks: DQNNetworks | Network) -> DQNNetworks:
    """A network factory may return the Q-network alone, or any object that has it as `q`."""
    if isinstance(networks, DQNNetworks):
        return networks
    q = getattr(networks, "q", networks)
    if not (callable(q) or hasattr(q, "apply")):
        raise UsageError(f"the networks are {networks!r:.80}, with no Q-network.\nReturn DQNNetworks(q).")
    return DQNNetworks(q)
