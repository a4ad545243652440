"""Generative adversarial imitation learning, around any agent that acts."""

import dataclasses
from typing import Any, NamedTuple

import haiku as hk
import jax
import jax.numpy as jnp
import numpy as np
from acme.types import Transition

from acmekit import replay, specs
from acmekit.actors import Policy, PolicyInput
from acmekit.adders import NStepAdder
from acmekit.builders.offline import fixed_table, locate_dataset, open_dataset, write_dataset
from acmekit.builders.wrappers import WrapperBuilder
from acmekit.compiling import call_once
from acmekit.errors import UsageError
from acmekit.learners import FlatSteps, Hooks, Part, adam
from acmekit.networks import Network, as_network, encode, from_bounds, head, mlp
from acmekit.settings import Settings, setting, spelled
from acmekit.specs import EnvironmentSpec
from acmekit.types import LossOutput, Nest, Parameters

EXPERT = "expert"
"""The name of the table that holds the expert's steps."""


@dataclasses.dataclass(frozen=True, kw_only=True)
class GAILConfig(Settings):
    """GAIL's settings."""

    dataset: str | None = setting(None, "The expert's episodes in Minari's format: a directory, or a downloaded id.")
    gail_learning_rate: float = setting(1e-4, "The discriminator's learning rate.", above=0)
    gail_hidden_sizes: tuple[int, ...] = setting((64, 64), "Widths of the discriminator.", minimum=1, maximum=2**16)
    gail_gradient_penalty: float = setting(
        0.1, "The cost of a discriminator that is steep in the encoded observation and action.", minimum=0
    )
    gail_reward_balance: float | None = setting(
        None,
        "1 pays −log(1 − D), which favours long episodes, and 0 pays log D, which favours ending them. With none, the "
        "share of the expert's episodes that do not terminate.",
        minimum=0,
        maximum=1,
    )

    def __post_init__(self) -> None:
        locate_dataset(self)
        super().__post_init__()


class GAILBuilder(WrapperBuilder[Any, Any]):
    """Adversarial imitation (Ho and Ermon, 2016): rewards for acting like --dataset replace the environment's."""

    wrapper_config: GAILConfig
    wrapper_config_class = GAILConfig
    takes_over = ("dataset",)

    def check_environment(self, environment_spec: EnvironmentSpec) -> None:
        super().check_environment(environment_spec)
        if specs.is_team(environment_spec.observations):
            raise UsageError("gail imitates one agent, but this environment has several.\nLeave it out.")
        if self.offline or getattr(self.config, "dataset", None):
            raise UsageError(
                "gail tells the agent's own steps from the expert's, so the agent cannot learn from a data set too.\n"
                "Wrap an agent that acts, such as ppo or sac, and give the data set to gail alone."
            )
        if not self.wrapper_config.dataset:
            raise UsageError(f"gail has no expert to imitate.\nGive {spelled('dataset')}. `acmekit record` writes one.")

    def make_replay_tables(self, environment_spec: EnvironmentSpec, policy: Any = None) -> list["replay.Table"]:
        """The agent's tables, and one of the expert's single steps."""
        size = open_dataset(str(self.wrapper_config.dataset), environment_spec).num_steps
        expert = fixed_table(EXPERT, size, NStepAdder.signature(environment_spec))
        return [*super().make_replay_tables(environment_spec, policy), expert]

    def write_fixed_data(
        self, replay_client: replay.ReplayClient, environment_spec: EnvironmentSpec, policy: Any
    ) -> None:
        super().write_fixed_data(replay_client, environment_spec, policy)
        adder = NStepAdder(replay_client, 1, 1.0, EXPERT)
        write_dataset(str(self.wrapper_config.dataset), adder, EXPERT, environment_spec, ())

    def make_policy(self, networks: Any, environment_spec: EnvironmentSpec, evaluation: bool = False) -> Any:
        """The agent's policy, from which the environment's rewards are hidden too."""
        policy = super().make_policy(networks, environment_spec, evaluation)
        return _without_rewards(policy) if isinstance(policy, Policy) else policy

    def make_hooks(self, random_key: jax.Array, networks: Any, environment_spec: EnvironmentSpec) -> list[Hooks]:
        """Zeroes the environment's rewards, trains the discriminator D, and pays for the steps that fool it."""
        config = self.wrapper_config
        network = _make_discriminator(environment_spec, config.gail_hidden_sizes)
        balance = config.gail_reward_balance
        if balance is None:
            episodes = open_dataset(str(config.dataset), environment_spec).episodes(environment_spec)
            balance = float(np.mean([episode.discount[-1] for episode in episodes]))

        def judge(parameters: Parameters, steps: FlatSteps | Transition) -> _Verdict:
            return network.apply(parameters.online["gail"], steps.observation, steps.action)

        def pay(parameters: Parameters, steps: FlatSteps, key: jax.Array) -> jax.Array:
            logits = judge(parameters, steps).logits
            reward = balance * jax.nn.softplus(logits) - (1 - balance) * jax.nn.softplus(-logits)
            return steps.reward + steps.span * reward  # The first term is 0, or another wrapper's bonus.

        def loss(parameters: Parameters, steps: FlatSteps, key: jax.Array, expert: Transition) -> LossOutput:
            own, experts = judge(parameters, steps), judge(parameters, expert)
            cross_entropy = steps.mean(jax.nn.softplus(own.logits)) + jnp.mean(jax.nn.softplus(-experts.logits))
            steepness = steps.mean(own.steepness) + jnp.mean(experts.steepness)
            accuracy = (steps.mean(own.logits < 0) + jnp.mean(experts.logits > 0)) / 2
            return LossOutput(cross_entropy + config.gail_gradient_penalty * steepness, {"accuracy": accuracy})

        example = specs.zeros((environment_spec.observations, environment_spec.actions), 1)
        parts = {"gail": Part(call_once(network.init, random_key, *example), adam(config.gail_learning_rate))}
        hooks = Hooks(items=lambda _, items, key: _unpaid(items), rewards=pay, parts=parts, loss=loss, table=EXPERT)
        return [*super().make_hooks(random_key, networks, environment_spec), hooks]


class _Verdict(NamedTuple):
    """What the discriminator makes of each step."""

    logits: jax.Array
    """Of D, the chance that the step is the expert's."""
    steepness: jax.Array
    """The squared norm of the logit's gradient in the encoded observation and action."""


def _make_discriminator(spec: EnvironmentSpec, hidden_sizes: tuple[int, ...]) -> Network:
    """A network from an observation and an action to a `_Verdict`."""
    is_bounded_box = specs.action_kind(spec.actions) == "Box" and np.isfinite(specs.bounds(spec.actions)).all()

    def sum_and_logits(features: jax.Array) -> tuple[jax.Array, jax.Array]:
        logits = head(mlp(features, hidden_sizes), 1, "logit")[:, 0]
        return logits.sum(), logits

    def discriminator(observation: Nest, action: Nest) -> _Verdict:
        seen = encode(spec.observations, observation, "auto", normalise=True)
        taken = from_bounds(spec.actions, action) if is_bounded_box else encode(spec.actions, action, "none")
        gradients, logits = hk.grad(sum_and_logits, has_aux=True)(jnp.concatenate([seen, taken], axis=-1))
        return _Verdict(logits, jnp.sum(gradients**2, axis=-1))

    return as_network(discriminator)


def _unpaid(record: Any) -> Any:
    """Items, or a policy's inputs, with rewards of 0."""
    return record._replace(reward=jnp.zeros_like(record.reward))


def _without_rewards(policy: Policy) -> Policy:
    """The policy, which sees rewards of 0 as it acts and as it gives new items their priorities."""
    outputs, priorities = policy.outputs, policy.priorities

    def step(params: Nest, state: Nest, inputs: PolicyInput, key: jax.Array) -> Any:
        return policy.step(params, state, _unpaid(inputs), key)

    return dataclasses.replace(
        policy,
        step=step,
        outputs=(lambda params, state, inputs: outputs(params, state, _unpaid(inputs))) if outputs else None,
        priorities=(lambda params, items: priorities(params, _unpaid(items))) if priorities else None,
    )
