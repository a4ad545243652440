"""MADDPG (Lowe et al., 2017), with MATD3's twin critics and delayed policies (Ackermann et al., 2019) as options."""

import dataclasses
import logging
from typing import Any, Literal

import jax
import numpy as np

from acmekit import replay, specs
from acmekit.actors import Policy, maddpg
from acmekit.adders import JointNStepAdder, SequenceAdder
from acmekit.builders.base import Builder
from acmekit.builders.config import ReplayConfig
from acmekit.builders.sequences import MAX_SEQUENCE_LENGTH, overlapping_adder, require_period
from acmekit.compiling import call_once
from acmekit.errors import UsageError
from acmekit.learners import Losses, Part
from acmekit.learners.maddpg import MADDPGLosses
from acmekit.networks import MADDPGNetworks, Network, action_mask, make_maddpg_networks
from acmekit.networks.base import check_action_mask
from acmekit.networks.maddpg import action_size, critic_view
from acmekit.settings import setting
from acmekit.specs import EnvironmentSpec
from acmekit.types import CORE_STATE, Nest

_log = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True, kw_only=True)
class MADDPGConfig(ReplayConfig):
    """An item holds every agent: one transition or, with recurrent actors, one sequence."""

    batch_size: int = 128
    num_sgd_steps_per_step: int = 8
    learning_rate: float = 3e-3
    max_gradient_norm: float | None = 1.0
    discount: float = 0.95
    samples_per_insert: float | None = 16.0
    policy_learning_rate: float = setting(1e-3, "The policies' learning rate; learning_rate is the critics'.", above=0)
    n_step: int = setting(1, "Environment steps in each return.", minimum=1, maximum=1_000)
    tau: float = setting(0.02, "The online weights' share in each target update.", above=0, maximum=1)
    reward_scale: float = setting(1.0, "Multiplies rewards in the loss.", above=0)
    logit_penalty: float = setting(1e-3, "The weight of the policies' squared outputs in their loss.", minimum=0)
    policy_activation: Literal["relu", "leaky_relu", "elu", "tanh"] = setting(
        "relu", "The default policies' activation. A policy whose ReLUs have all died ignores its observation."
    )
    gumbel_temperature: float = setting(1.0, "The softness of a discrete action's gradient.", above=0)
    exploration_start: float = setting(
        1.0,
        "The first exploration level: the chance of a random choice, or a Box's noise in half ranges.",
        minimum=0,
        maximum=1,
    )
    exploration_end: float = setting(0.1, "The exploration level after the decay.", minimum=0, maximum=1)
    exploration_decay_steps: int = setting(10_000, "Environment steps, over all actors, of the decay.", minimum=0)
    share_weights: bool = setting(False, "Agents of one group share their networks.")
    twin_critics: bool = setting(False, "Two critics for each agent, with the smaller target value (MATD3).")
    policy_delay: int = setting(
        1, "Gradient updates of the critics for each of the policies (MATD3).", minimum=1, maximum=1_000
    )
    target_noise: float = setting(0.0, "Noise on the target policies' Box actions, in half ranges (MATD3).", minimum=0)
    independent_critics: bool = setting(False, "Each critic sees only its own agent, as a baseline.")
    use_state: bool = setting(False, "Critics see the environment's state(), where it has one, not the observations.")
    fingerprint: bool = setting(False, "Store the learner step and exploration level, and show them to the networks.")
    recurrent: bool = setting(False, "Give the default networks an LSTM, and store sequences.")
    lstm_size: int = setting(32, "Units of that LSTM.", minimum=1, maximum=2**14)
    burn_in_length: int = setting(
        5,
        "Earlier steps that a sequence shows the networks, with no loss of their own.",
        minimum=0,
        maximum=MAX_SEQUENCE_LENGTH,
    )
    trace_length: int = setting(
        10, "Steps of a sequence that are learned from.", minimum=1, maximum=MAX_SEQUENCE_LENGTH
    )
    sequence_period: int | None = setting(None, "Steps between sequences. With none, half the trace.", minimum=1)

    def __post_init__(self) -> None:
        super().__post_init__()
        require_period(self.sequence_period, self.trace_length, "trace_length")
        if self.use_state and self.independent_critics:
            raise UsageError("independent critics do not see the state.\nDrop --use-state or --independent-critics.")

    @property
    def sequence_length(self) -> int:
        return self.burn_in_length + self.trace_length + 1


class MADDPGBuilder(Builder):
    config: MADDPGConfig
    config_class = MADDPGConfig
    action_kinds = (specs.MULTI_AGENT,)
    default_num_envs = 8

    @property
    def uses_state(self) -> bool:  # type: ignore[override]
        return self.config.use_state

    def check_environment(self, environment_spec: EnvironmentSpec) -> None:
        for name, group in specs.groups(environment_spec).items():
            if group.is_discrete:
                check_action_mask(group.observation, group.action.num_values)
            elif (kind := specs.action_kind(group.action)) != "Box":
                raise UsageError(
                    f"MADDPG needs Discrete or Box actions, but those of {name} are {kind}.\nWrap the environment."
                )
            elif action_mask(group.observation) is not None:
                raise UsageError(
                    f"{name} observes an action_mask, but Box actions cannot be masked.\nRename that entry."
                )
            else:
                specs.require_finite_bounds(group.action)
        if self.config.share_weights and all(group.size == 1 for group in specs.groups(environment_spec).values()):
            _log.warning(
                "no weights are shared: a group needs equal spaces, and names that differ only in a last number"
            )
        if self.config.use_state and "state" not in environment_spec.observations:
            _log.warning(
                "the environment has no state() with a supported state_space, so the critics see the observations"
            )

    def make_replay_tables(self, environment_spec: EnvironmentSpec, policy: Any = None) -> list["replay.Table"]:
        """One uniform table of joint transitions or, when the actors have a recurrent state, of joint sequences."""
        extras_spec = self.extras_spec(environment_spec, policy)
        if CORE_STATE in extras_spec:
            signature = SequenceAdder.signature(environment_spec, extras_spec, self.config.sequence_length)
        else:
            signature = JointNStepAdder.signature(environment_spec, extras_spec)
        return [
            replay.Table(
                name=self.config.replay_table_name,
                sampler=replay.selectors.Uniform(),
                remover=replay.selectors.Fifo(),
                max_size=self.config.max_replay_size,
                rate_limiter=replay.ratio_limiter(self.config),
                signature=signature,
            )
        ]

    def make_adder(
        self, replay_client: Any, environment_spec: EnvironmentSpec | None = None, policy: Any = None
    ) -> JointNStepAdder | SequenceAdder:
        config = self.config
        if not (config.recurrent if policy is None else CORE_STATE in policy.extras_spec):
            return JointNStepAdder(replay_client, config.n_step, config.discount, config.replay_table_name)
        return overlapping_adder(replay_client, config)

    def _critic(self, environment_spec: EnvironmentSpec) -> str:
        has_state = self.config.use_state and "state" in environment_spec.observations
        return "independent" if self.config.independent_critics else "state" if has_state else "joint"

    def make_networks(self, environment_spec: EnvironmentSpec) -> MADDPGNetworks:
        config, critic = self.config, self._critic(environment_spec)
        lstm_size = config.lstm_size if config.recurrent else None
        return make_maddpg_networks(environment_spec, config.hidden_sizes, lstm_size, critic, config.policy_activation)

    def make_policy(
        self, networks: MADDPGNetworks, environment_spec: EnvironmentSpec, evaluation: bool = False
    ) -> Policy:
        return maddpg.make_policy(networks, self.config, environment_spec, evaluation)

    def make_parts(
        self, random_key: jax.Array, networks: MADDPGNetworks, environment_spec: EnvironmentSpec
    ) -> dict[str, Part]:
        config, groups, kind = self.config, specs.groups(environment_spec), self._critic(environment_spec)
        all_actions = sum(group.size * action_size(group.action) for group in groups.values())
        active, memory = np.ones((1, 2), bool), specs.zeros(networks.initial_memory, 2)

        def weights(network: Network, key: jax.Array, size: int, *inputs: Nest) -> Nest:
            if config.share_weights:
                return call_once(network.init, key, *inputs)
            return call_once(
                lambda one: jax.vmap(lambda each: network.init(each, *inputs))(jax.random.split(one, size)), key
            )

        policies, critics = {}, {}
        for (name, group), key in zip(groups.items(), jax.random.split(random_key, len(groups)), strict=True):
            policy_key, *critic_keys = jax.random.split(key, 2 + config.twin_critics)
            own, view = specs.zeros(
                (group.observation, critic_view(environment_spec.observations, group.observation, kind)), 1, 2
            )
            context = np.zeros((1, 2, group.size * config.share_weights + 2 * config.fingerprint), np.float32)
            actions = np.zeros((1, 2, action_size(group.action) if kind == "independent" else all_actions), np.float32)
            policies[name] = weights(networks.policies[name], policy_key, group.size, own, context, active, memory)
            critics[name] = [
                weights(networks.critics[name], each, group.size, view, actions, context, active)
                for each in critic_keys
            ]
        delay, optimizer = config.policy_delay, config.optimizer(config.policy_learning_rate)
        return {
            "policies": Part(policies, optimizer, acts=True, target_period=delay, target_rate=config.tau, period=delay),
            "critics": Part(critics, config.optimizer(), target_period=delay, target_rate=config.tau),
        }

    def make_loss(self, networks: MADDPGNetworks, environment_spec: EnvironmentSpec) -> Losses:
        return MADDPGLosses(networks, self.config, environment_spec, self._critic(environment_spec)).by_part()
