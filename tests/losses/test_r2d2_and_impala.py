"""The R2D2 and IMPALA losses, against the papers' definitions written as NumPy loops over time.

The network is a small recurrent one that NumPy can follow step by step. The batches are made by hand, with random
numbers in their padding.
"""

import acme
import jax
import jax.numpy as jnp
import numpy as np
import pytest

from acmekit import specs
from acmekit.builders import IMPALABuilder, IMPALAConfig, R2D2Builder, R2D2Config
from acmekit.networks import Network, SequenceNetworks
from acmekit.types import Batch, Parameters, Sequence

KEY = jax.random.PRNGKey(0)
LENGTH, ACTIONS, MEMORY, UPDATES = 9, 3, 4, 30
SPEC = acme.specs.EnvironmentSpec(
    specs.Array((2,), np.float32),
    specs.DiscreteArray(ACTIONS),
    specs.Array((), np.float32),
    specs.Array((), np.float32),
)
# Each sequence's real steps, and whether its episode terminates at the last. Otherwise it is cut or times out.
LAYOUTS = [
    (range(0, 8), False),
    (range(0, 8), True),
    (range(0, 5), False),
    (range(0, 5), True),
    (range(1, 7), False),
    (range(2, 3), True),
    (range(0, 2), False),
]


def make_weights(random):
    shapes = {"input": (4, MEMORY), "memory": (MEMORY, MEMORY), "actions": (MEMORY, ACTIONS), "value": (MEMORY,)}
    return {name: random.normal(size=shape).astype(np.float32) for name, shape in shapes.items()}


def make_items(random):
    shape = (len(LAYOUTS), LENGTH)
    mask, discount = np.zeros(shape, bool), np.ones(shape, np.float32)
    for index, (steps, terminates) in enumerate(LAYOUTS):
        mask[index, steps] = True
        discount[index, steps[-1]] = 0.0 if terminates else 1.0

    def normal(*size):
        return random.normal(size=size).astype(np.float32)

    core_state = {
        "memory": normal(len(LAYOUTS), MEMORY),
        "action": random.integers(ACTIONS, size=len(LAYOUTS), dtype=np.int32),
        "reward": normal(len(LAYOUTS)),
    }
    extras = {"core_state": core_state, "logits": normal(*shape, ACTIONS), "learner_steps": abs(normal(*shape))}
    action = random.integers(ACTIONS, size=shape, dtype=np.int32)
    return Sequence(normal(*shape, 2), action, 3 * normal(*shape), discount, mask, extras)


def make_networks(has_value):
    def unroll(weights, inputs, memory):
        def step(memory, row):
            history = jnp.stack([row.previous_action, row.previous_reward], -1)
            new = jnp.tanh(jnp.hstack([row.observation, history]) @ weights["input"] + memory @ weights["memory"])
            return jnp.where(row.active[:, None], new, memory), new

        memory, hidden = jax.lax.scan(step, memory, inputs)
        scores = hidden @ weights["actions"]
        return ((scores, hidden @ weights["value"]) if has_value else scores), memory

    return SequenceNetworks(Network(init=None, apply=unroll), np.zeros(MEMORY, np.float32))


def memories(weights, item, steps):
    """The network's memory by row, after each real step's observation and after the one that follows the last."""
    state = item.extras["core_state"]
    memory, action, reward = state["memory"], state["action"], state["reward"]
    found = {}
    for t in range(steps.start, steps.stop + 1):
        seen = np.array([*item.observation[t], action, reward], np.float64)
        memory = found[t] = np.tanh(seen @ weights["input"] + memory @ weights["memory"])
        action, reward = item.action[t], item.reward[t]
    return found


def each_item(items):
    for index, (steps, _) in enumerate(LAYOUTS):
        yield jax.tree.map(lambda leaf, index=index: leaf[index], items), steps


def rescale(x, epsilon):
    return np.sign(x) * (np.sqrt(abs(x) + 1) - 1) + epsilon * x


def unrescale(y, epsilon):
    """The closed form of Pohlen et al. (2018), proposition A.2."""
    root = (np.sqrt(1 + 4 * epsilon * (abs(y) + 1 + epsilon)) - 1) / (2 * epsilon)
    return np.sign(y) * (root**2 - 1)


def r2d2_errors(config, online, target, item, steps):
    """The error of each real step after the burn-in. Each network warms its own memory."""
    q = {t: memory @ online["actions"] for t, memory in memories(online, item, steps).items()}
    q_target = {t: memory @ target["actions"] for t, memory in memories(target, item, steps).items()}
    errors = []
    for t in range(max(steps.start, config.burn_in_length), steps.stop):
        end = min(t + config.n_step, steps.stop)
        rewards, discount = 0.0, 1.0
        for k in range(t, end):
            rewards += discount * item.reward[k]
            discount *= config.discount * item.discount[k]
        value = unrescale(q_target[end][np.argmax(q[end])], config.rescaling_epsilon)
        errors.append(rescale(rewards + discount * value, config.rescaling_epsilon) - q[t][item.action[t]])
    return np.array(errors)


@pytest.mark.parametrize(
    ("settings", "exponent"),
    [
        ({"burn_in_length": 2, "trace_length": 6, "n_step": 3}, 0.6),
        ({"burn_in_length": 0, "trace_length": 8, "n_step": 1, "importance_sampling_exponent": 0.0}, 0.0),
        (
            {
                "burn_in_length": 3,
                "trace_length": 5,
                "n_step": 20,
                "rescaling_epsilon": 0.1,
                "max_priority_weight": 0.3,
                "importance_sampling_anneal_updates": 4 * UPDATES,
            },
            0.6 + (1 - 0.6) / 4,
        ),
    ],
)
def test_r2d2_gives_the_loss_and_priorities_of_n_step_double_q_learning(settings, exponent):
    config, random = R2D2Config(discount=0.9, **settings), np.random.default_rng(0)
    online, target, items = make_weights(random), make_weights(random), make_items(random)
    probability = random.uniform(0.01, 0.2, len(LAYOUTS))

    errors = [r2d2_errors(config, online, target, item, steps) for item, steps in each_item(items)]
    weights = probability**-exponent / np.max(probability**-exponent)
    total = sum(weight * 0.5 * np.sum(each**2) for weight, each in zip(weights, errors, strict=True))
    share, priorities = config.max_priority_weight, []
    for each in errors:
        priorities.append(share * abs(each).max() + (1 - share) * abs(each).mean() if len(each) else 0.0)

    loss = jax.jit(R2D2Builder(config).make_loss(make_networks(has_value=False), SPEC))
    output = loss(Parameters({"q": online}, {"q": target}, {}, UPDATES), Batch(items, probability), KEY)
    assert output.loss == pytest.approx(total / sum(map(len, errors)), rel=1e-4)
    assert output.metrics["td_error"] == pytest.approx(abs(np.concatenate(errors)).mean(), rel=1e-4)
    np.testing.assert_allclose(output.priorities, priorities, atol=1e-4)
    assert output.priorities.min() > 0, "an item without priority would never be drawn again"


def log_softmax(logits):
    return logits - np.log(np.sum(np.exp(logits)))


def vtrace_targets(config, weights, item, steps):
    """Each real step's value target, as the sum in equation 1 of Espeholt et al. (2018), and its advantage."""
    hidden = memories(weights, item, steps)
    value = {t: memory @ weights["value"] for t, memory in hidden.items()}
    limit = config.max_abs_reward or np.inf
    reward = config.reward_scale * np.clip(item.reward, -limit, limit)
    discount = config.discount * item.discount
    ratio = {}
    for t in steps:
        log_ratios = log_softmax(hidden[t] @ weights["actions"]) - log_softmax(item.extras["logits"][t])
        ratio[t] = np.exp(log_ratios[item.action[t]])

    targets = dict(value)
    for s in steps:
        trace = 1.0
        for t in range(s, steps.stop):
            targets[s] += trace * min(config.max_rho, ratio[t]) * (reward[t] + discount[t] * value[t + 1] - value[t])
            trace *= discount[t] * config.vtrace_lambda * min(1.0, ratio[t])

    advantages = {}
    for t in steps:
        # With λ below 1 the next target is mixed with the next value, as in rlax.
        following = config.vtrace_lambda * targets[t + 1] + (1 - config.vtrace_lambda) * value[t + 1]
        advantages[t] = min(config.max_rho, ratio[t]) * (reward[t] + discount[t] * following - value[t])
    return targets, advantages


def impala_terms(config, weights, items, fixed_weights):
    """The loss and its terms, as means over real steps. Targets and advantages come from `fixed_weights`."""
    terms = {"policy_loss": [], "value_loss": [], "entropy": [], "policy_lag": []}
    for item, steps in each_item(items):
        targets, advantages = vtrace_targets(config, fixed_weights, item, steps)
        hidden = memories(weights, item, steps)
        for t in steps:
            log_policy = log_softmax(hidden[t] @ weights["actions"])
            terms["policy_loss"].append(-advantages[t] * log_policy[item.action[t]])
            terms["value_loss"].append(0.5 * (targets[t] - hidden[t] @ weights["value"]) ** 2)
            terms["entropy"].append(-np.sum(np.exp(log_policy) * log_policy))
            terms["policy_lag"].append(UPDATES - item.extras["learner_steps"][t])
    means = {name: np.mean(values) for name, values in terms.items()}
    loss = means["policy_loss"] + config.baseline_cost * means["value_loss"] - config.entropy_cost * means["entropy"]
    return means | {"loss": loss}


@pytest.mark.parametrize(
    "settings",
    [
        {"vtrace_lambda": 1.0},
        {"vtrace_lambda": 0.7, "max_rho": 2.0, "baseline_cost": 0.2, "entropy_cost": 0.5},
        {"max_rho": 0.5, "reward_scale": 0.3, "max_abs_reward": 2.0},
    ],
)
def test_impala_gives_the_loss_of_vtrace_and_holds_targets_and_advantages_constant(settings):
    config = IMPALAConfig(sequence_length=LENGTH, discount=0.9, recurrent=True, **settings)
    random = np.random.default_rng(0)
    weights, direction, items = make_weights(random), make_weights(random), make_items(random)
    loss = IMPALABuilder(config).make_loss(make_networks(has_value=True), SPEC)

    def terms(weights):
        output = loss(Parameters({"network": weights}, {}, {}, UPDATES), Batch(items, np.ones(len(LAYOUTS))), KEY)
        return {**output.metrics, "loss": output.loss}

    actual, slopes = jax.jit(lambda: jax.jvp(terms, [weights], [direction]))()
    for name, expected in impala_terms(config, weights, items, weights).items():
        assert actual[name] == pytest.approx(expected, rel=1e-4), name

    def loss_at(distance):
        moved = {name: weights[name] + distance * direction[name].astype(np.float64) for name in weights}
        return impala_terms(config, moved, items, weights)["loss"]

    assert slopes["loss"] == pytest.approx((loss_at(1e-6) - loss_at(-1e-6)) / 2e-6, rel=1e-3)
