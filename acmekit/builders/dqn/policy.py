"""DQN's policy."""

import functools

import jax
import numpy as np
from acme.types import Transition

from acmekit.actors import Policy, PolicyInput, PolicyOutput, epsilon_greedy, exploration_rate
from acmekit.actors.exploration import Repeat, repeating_epsilon_greedy
from acmekit.builders.dqn.config import DQNConfig
from acmekit.builders.dqn.heads import make_head
from acmekit.builders.dqn.loss import DQNLoss
from acmekit.networks import Network, action_mask
from acmekit.networks.layers import network_key
from acmekit.normalisers.rewards import in_own_units
from acmekit.types import REWARD_STATISTICS, Nest


def epsilon_greedy_policy(network: Network, config: DQNConfig, evaluation: bool) -> Policy:
    """Epsilon-greedy on the action values, among the legal actions.

    Args:
        network: The Q-network, whose weights are the part "q".
        config: DQN's settings.
        evaluation: Whether to act with `evaluation_epsilon`, and without a noisy network's noise or repeated actions.

    Returns:
        The policy. It has a state only if it repeats random actions (εz-greedy).
    """
    head = make_head(config)
    repeats_actions = config.epsilon_max_repeat > 1 and not evaluation

    def step(params: Nest, state: Nest, inputs: PolicyInput, key: jax.Array) -> PolicyOutput:
        epsilon = config.evaluation_epsilon if evaluation else exploration_rate(config, inputs)
        if evaluation:
            outputs = network.apply(params["q"], inputs.observation)
        else:
            outputs = network.sample(params["q"], network_key(key), inputs.observation)
        q_values = head.q_values(outputs)
        legal = action_mask(inputs.observation)
        if repeats_actions:
            repeat = repeating_epsilon_greedy(key, q_values, epsilon, legal, state, config.epsilon_max_repeat)
            return PolicyOutput(repeat.action, state=repeat)
        return PolicyOutput(epsilon_greedy(key, q_values, epsilon, legal))

    def priorities(params: Nest, transitions: Transition) -> jax.Array:
        normaliser = config.reward_normaliser()
        if normaliser and REWARD_STATISTICS in params:
            transitions = normaliser.normalised(params[REWARD_STATISTICS], transitions)
        return DQNLoss(network, config).actor_priorities(params["q"], transitions)

    def named_outputs(params: Nest, state: Nest, inputs: PolicyInput) -> dict[str, Nest]:
        outputs = network.apply(params["q"], inputs.observation)
        unnormalise = functools.partial(in_own_units, params, discount=config.discount)
        return {"q": unnormalise(head.q_values(outputs)), **head.distribution(outputs, unnormalise)}

    return Policy(
        step,
        initial_state=Repeat(action=np.int32(0), steps_left=np.int32(0)) if repeats_actions else (),
        priorities=priorities if config.actor_priorities else None,
        outputs=named_outputs,
    )
