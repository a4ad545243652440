"""A loaded policy's batches, outputs and weights."""

import gymnasium
import jax
import numpy as np
import pytest
from gymnasium import spaces
from helpers import FIXTURES, Sampled, parameters_of, tiny, train

import acmekit
from acmekit import UsageError, builders
from acmekit.actors import Actor, Policy, PolicyOutput
from acmekit.envs import adapt
from acmekit.inference.loaded_policy import LoadedPolicy
from acmekit.testing import Corridor, Match, Reach, Relay, TeamRecall
from acmekit.training.bound_builder import BoundBuilder
from acmekit.training.weights import PolicySnapshot

SMALL = {"hidden_sizes": (8,)}


def nested():
    parts = {"a": spaces.Box(-1, 1, (2,)), "b": spaces.Tuple([spaces.Discrete(3, start=1), spaces.Box(0, 1, (1,))])}
    return Sampled(spaces.Dict(parts), spaces.Discrete(3, start=5), length=9)


def untrained(builder, factory):
    """A policy with random weights, and some observations for it."""
    environment = adapt(factory(), seed=0)
    if environment.spaces.agents:
        environment = environment.without_state()
    agent = BoundBuilder(acmekit.Experiment(builder, factory), environment.spaces)
    _, parameters = parameters_of(builder, agent.spec)
    weights = parameters.online | parameters.statistics
    observations = [environment.original.reset(seed=seed)[0] for seed in range(4)]
    return LoadedPolicy(agent, environment.spaces, PolicySnapshot(weights)), observations


def assert_close(first, second):
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, rtol=1e-4, atol=1e-5), first, second)


@pytest.mark.parametrize(
    ("builder", "factory", "names"),
    [
        (builders.DQNBuilder(builders.DQNConfig(**SMALL)), nested, {"q"}),
        (builders.RainbowBuilder(builders.RainbowConfig(**SMALL)), Match, {"q", "atoms", "probabilities"}),
        (builders.R2D2Builder(builders.R2D2Config(**SMALL, lstm_size=8)), nested, {"q"}),
        (builders.SACBuilder(builders.SACConfig(**SMALL)), Reach, {"mean", "std"}),
        (builders.IMPALABuilder(builders.IMPALAConfig(**SMALL, recurrent=True)), Match, {"probabilities", "value"}),
        (builders.PPOBuilder(builders.PPOConfig(**SMALL)), Reach, {"mean", "std", "value"}),
        (builders.BCBuilder(builders.BCConfig(**SMALL)), Match, {"logits", "probabilities"}),
        (builders.MADDPGBuilder(builders.MADDPGConfig(**SMALL)), Relay, {"logits", "mean"}),
        pytest.param(
            builders.MADDPGBuilder(builders.MADDPGConfig(**SMALL, recurrent=True)),
            TeamRecall,
            {"probabilities"},
            marks=pytest.mark.long,
        ),
    ],
)
def test_a_batch_and_the_outputs_agree_with_single_calls_over_an_episode(builder, factory, names):
    policy, observations = untrained(builder, factory)
    episodes = [observations[index:] + observations[:index] for index in range(2)]
    expected = []
    for episode in episodes:
        policy.reset()
        expected.append([])
        for time, observation in enumerate(episode):
            outputs = policy.outputs(observation, time)
            assert_close(policy.outputs(observation, time), outputs)  # Looking changes nothing.
            assert_close(policy(observation, time), outputs["action"])
            expected[-1].append(outputs)
    assert names <= outputs.keys()
    for name in names & {"q"}:
        assert outputs["action"] - outputs[name].argmax() == (5 if factory is nested else 0)
    if "atoms" in names:
        assert_close(outputs["probabilities"] @ outputs["atoms"], outputs["q"])

    policy.reset()
    for time, batch in enumerate(map(list, zip(*episodes, strict=True))):
        outputs = policy.batch_outputs(batch, time)
        actions = policy.batch(batch, [time, time])
        for index in range(2):
            assert_close(jax.tree.map(lambda leaf, index=index: leaf[index], outputs), expected[index][time])
            assert_close(actions[index], expected[index][time]["action"])
    restarted = policy.batch_outputs([episodes[0][0], episodes[1][0]], first=[True, False])
    assert_close(jax.tree.map(lambda leaf: leaf[0], restarted), expected[0][0])


def test_a_batch_may_be_stacked_as_a_vector_environment_gives_it_and_a_wrong_one_is_refused():
    policy, observations = untrained(builders.DQNBuilder(builders.DQNConfig(**SMALL)), nested)
    stacked, _ = gymnasium.vector.SyncVectorEnv([nested] * 4).reset(seed=0)
    assert_close(policy.batch_outputs(stacked), policy.batch_outputs(observations))
    for wrong in ([], observations[0], 3, [{"a": 1}]):
        with pytest.raises(UsageError, match="leading axis"):
            policy.batch(wrong)
    with pytest.raises(UsageError, match="each of 4 rows"):
        policy.batch(stacked, first=[True, False])


def test_assigned_weights_are_acted_on_and_a_released_run_has_outputs():
    policy = acmekit.load_policy(FIXTURES / "dqn")
    assert np.ptp(policy.outputs(1)["q"]) > 0 and "DQNBuilder at step" in repr(policy)
    actions = list(policy.batch(np.arange(4)))
    policy.params.clear()  # That is a copy.
    assert [policy(symbol) for symbol in range(4)] == actions != [0] * 4
    policy.params = jax.tree.map(np.zeros_like, policy.params)
    assert not policy.outputs(1)["q"].any()
    assert [policy(symbol) for symbol in range(4)] == list(policy.batch(np.arange(4))) == [0] * 4
    with pytest.raises(UsageError, match="names or shapes"):
        policy.params = {}


class OwnPolicy(builders.DQNBuilder):
    def make_policy(self, networks, environment_spec, evaluation=False):
        def step(params, state, inputs, key):
            return PolicyOutput(inputs.observation, extras={"twice": 2.0 * inputs.observation})

        return Policy(step, extras_spec={"twice": acmekit.specs.Array((), np.float32)})


class OwnActor(builders.DQNBuilder):
    def make_actor(self, *arguments):
        class Contrary(Actor):
            def select_action(self, observation):
                return 3 - observation

        return Contrary(*arguments)


def test_an_own_policy_shows_its_extras_and_an_own_actor_acts_in_batches():
    assert untrained(OwnPolicy(), Match)[0].outputs(3) == {"action": 3, "twice": 6}
    policy, _ = untrained(OwnActor(), Match)
    assert [list(policy.batch([0, 2])) for _ in range(2)] == [[3, 1]] * 2
    with pytest.raises(UsageError, match="in Python"):
        policy.outputs(0)


class Wage(Corridor):
    """Pays 100 in each of two steps, so the first state is worth 100 + 0.5 × 100."""

    def __init__(self):
        super().__init__(length=2)

    def _act(self, action):
        return 100.0


@pytest.mark.long
@pytest.mark.parametrize(
    ("agent", "steps", "settings"),
    [
        ("dqn", 3000, {"min_replay_size": 32, "target_update_period": 10}),
        ("r2d2", 3000, {"min_replay_size": 32, "burn_in_length": 0, "trace_length": 2, "sequence_period": 2}),
        ("impala", 20_000, {"reward_scale": 0.01, "sequence_length": 3}),
        ("ppo", 3000, {"unroll_length": 16}),
    ],
)
def test_values_are_in_the_tasks_own_units(agent, steps, settings, tmp_path):
    experiment = acmekit.Experiment.from_preset(
        agent, Wage, steps=steps, discount=0.5, learning_rate=3e-3, hidden_sizes=(16,), **settings
    )
    train(experiment, tmp_path, replay="memory")
    outputs = acmekit.load_policy(tmp_path).outputs(Wage().reset()[0])
    assert np.max(outputs["q"] if "q" in outputs else outputs["value"]) == pytest.approx(150, rel=0.1)


class Masked(Match):
    def action_masks(self):
        return np.arange(4) >= 2


def test_each_row_of_a_batch_obeys_its_mask(tmp_path):
    train(tiny(Masked, steps=60), tmp_path, replay="memory")
    policy, masks = acmekit.load_policy(tmp_path), np.eye(4, dtype=bool)[::-1]
    assert list(policy.batch(np.arange(4), action_mask=masks)) == [3, 2, 1, 0]
    assert policy.outputs(0, action_mask=masks[1])["action"] == 2
    for call in (lambda: policy(0), lambda: policy.batch([0]), lambda: policy.batch([0], action_mask=[None])):
        with pytest.raises(UsageError, match="trained with action masks"):
            call()


def test_what_has_no_right_action_is_refused():
    policy, (observation, *_) = untrained(builders.DQNBuilder(builders.DQNConfig(**SMALL)), nested)
    broken = observation | {"a": np.float32([0, np.nan])}
    stacked = jax.tree.map(lambda leaf: np.stack([leaf]), broken)
    for call, given in [(policy, broken), (policy.outputs, broken), (policy.batch, [broken]), (policy.batch, stacked)]:
        with pytest.raises(UsageError, match="NaN"):
            call(given)
    with pytest.raises(UsageError, match="finite number"):
        policy(observation, np.inf)
    with pytest.raises(UsageError, match="would not obey"):
        policy(observation, action_mask=[1, 0, 0])
