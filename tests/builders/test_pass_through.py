"""A subclass that changes nothing trains its parent's weights, to the bit, whichever methods it overrides."""

import functools
import inspect

import numpy as np
import pytest
from helpers import TINY, tiny, train

import acmekit
from acmekit import UsageError
from acmekit.actors import Actor, Policy, PolicyOutput
from acmekit.adders import NStepAdder
from acmekit.builders import Builder, DQNBuilder, DQNConfig, SecondTableBuilder, WrapperBuilder, registry
from acmekit.learners import LearnerWrapper
from acmekit.runs import RunDirectory
from acmekit.testing import Match

SMALL = TINY | {
    "batch_size": 8,
    "samples_per_insert": 1,
    "min_replay_size": 8,
    "num_sgd_steps_per_step": 1,
    "unroll_length": 8,
    "num_epochs": 1,
}


class MaskedMatch(Match):
    """Forbids one wrong answer, in its info."""

    def reset(self, **options):
        observation, _ = super().reset(**options)
        return observation, {"action_mask": np.arange(4) != 3 - observation}

    def step(self, action):
        assert action != 3 - self._symbol
        observation, *outcome, _ = super().step(action)
        return observation, *outcome, {"action_mask": np.arange(4) != 3 - observation}


def public_methods(cls):
    members = {name: inspect.getattr_static(cls, name) for name in dir(cls) if not name.startswith("_")}
    return [name for name, member in members.items() if inspect.isfunction(member)]


@functools.cache
def passing_on(parent, *names):
    """A subclass whose overrides of these methods, or of all public ones, only call the parent's."""

    def override(name):
        return lambda self, *arguments, **keywords: getattr(parent, name)(self, *arguments, **keywords)

    return type(f"Same{parent.__name__}", (parent,), {name: override(name) for name in names or public_methods(parent)})


def recast(thing, *names):
    """The object, as one of such a subclass."""
    thing.__class__ = passing_on(type(thing), *names)
    return thing


class SameThroughout(WrapperBuilder):
    """Overrides every method of the agent's adder, actor and learner, and wraps the learner too."""

    def make_adder(self, *arguments):
        return recast(super().make_adder(*arguments))

    def make_actor(self, *arguments):
        return recast(super().make_actor(*arguments))

    def make_learner(self, *arguments):
        return recast(LearnerWrapper(recast(super().make_learner(*arguments))))


def weights(builder, task, out, num_envs=2):
    budget = {"updates": 4} if builder.offline else {"max_num_actor_steps": 120}
    options = {} if builder.offline else {"num_envs": num_envs}
    result = train(acmekit.Experiment(builder, task, **budget), out, eval_episodes=0, **options)
    assert result.learner_steps > 1
    return RunDirectory(out).checkpoints.latest().contents["learner.safetensors"]


@pytest.fixture(scope="module")
def dataset(tmp_path_factory):
    folder = tmp_path_factory.mktemp("recorded")
    train(tiny(MaskedMatch, 8), folder / "run", eval_episodes=0)
    acmekit.record(folder / "run", folder / "set", episodes=4)
    return str(folder / "set")


@pytest.mark.parametrize(
    "agent",
    [
        "dqn",
        *(pytest.param(agent, marks=pytest.mark.long) for agent in ("ppo", "bc")),
    ],
)
def test_an_agent_equals_its_subclass_within_a_wrapper(agent, request, tmp_path):
    parent = registry.find(agent)
    fields = registry.config_fields(parent)
    settings = {name: value for name, value in SMALL.items() if name in fields}
    if parent.offline:
        settings["dataset"] = request.getfixturevalue("dataset")
    config = parent.config_class(**settings)
    same = recast(SameThroughout(WrapperBuilder(passing_on(parent)(config))))
    assert weights(same, MaskedMatch, tmp_path / "same") == weights(parent(config), MaskedMatch, tmp_path / "parent")


class OneAtATime(DQNBuilder):
    def make_adder(self, *arguments):
        return recast(super().make_adder(*arguments), "add_first", "add")

    def make_actor(self, *arguments):
        return recast(super().make_actor(*arguments), "observe_first", "select_action", "observe")


def test_overrides_of_acmes_methods_change_nothing_in_one_environment_and_are_refused_in_several(tmp_path):
    own, parent = OneAtATime(DQNConfig(**TINY)), DQNBuilder(DQNConfig(**TINY))
    assert weights(own, MaskedMatch, tmp_path / "own", 1) == weights(parent, MaskedMatch, tmp_path / "parent", 1)
    with pytest.raises(UsageError, match=r"overrides select_action.*\nSet batched = False"):
        weights(own, MaskedMatch, tmp_path / "several")
    assert not (tmp_path / "several").exists()


def test_an_actors_batch_methods_are_called_when_each_environment_has_its_own_adder(tmp_path):
    sizes = []

    class Counting(Actor):
        def observe_batch(self, action, step):
            sizes.append(len(action))
            super().observe_batch(action, step)

    class Single(NStepAdder):
        batched = False

    class Agent(DQNBuilder):
        def make_adder(self, replay_client):
            return Single(replay_client)

        def make_actor(self, *arguments):
            return Counting(*arguments)

    train(tiny(steps=12, builder=Agent(DQNConfig(**TINY))), tmp_path, num_envs=3, eval_episodes=0)
    assert sizes == [1] * 12


def test_an_override_of_step_finds_the_step_done(tmp_path):
    seen = []

    class Looking(LearnerWrapper):
        def step(self):
            super().step()
            seen.append(self.updates)

    class Agent(DQNBuilder):
        def make_learner(self, *arguments):
            return Looking(super().make_learner(*arguments))

    own = weights(Agent(DQNConfig(**TINY)), MaskedMatch, tmp_path / "own")
    assert seen[:3] == [2, 4, 6]
    assert own == weights(DQNBuilder(DQNConfig(**TINY)), MaskedMatch, tmp_path / "parent")


def test_a_wrapper_has_the_wrapped_builders_attributes_unless_it_declares_its_own():
    class Wide(WrapperBuilder):
        default_num_envs = 5

    for agent in registry.registered():
        builder = registry.find(agent)()
        for name in inspect.get_annotations(Builder).keys() - {"config_class", "presets"}:
            assert getattr(WrapperBuilder(builder), name) == getattr(builder, name), name
    assert Wide(DQNBuilder()).default_num_envs == 5


class Unchecked(MaskedMatch):
    def step(self, action):
        return super().step(self._symbol)


class AlwaysZero(DQNBuilder):
    def make_policy(self, networks, environment_spec, evaluation=False):
        return Policy(lambda params, state, inputs, key: PolicyOutput(np.int32(0) * inputs.rank.astype(np.int32)))


class PlainLoss(DQNBuilder):
    def make_loss(self, networks, environment_spec):
        return lambda parameters, batch, key: batch.data.observation.mean()


@pytest.mark.parametrize(
    ("agent", "message"), [(AlwaysZero, "mask forbids"), (PlainLoss, r"(?s)'mean'.*specs.without_masks")]
)
def test_a_subclass_whose_own_code_ignores_masks_is_told_the_way_out(agent, message, tmp_path):
    with pytest.raises(UsageError, match=message + r".*\n?.*obeys_action_masks = False"):
        train(tiny(Unchecked, builder=agent(DQNConfig(**TINY))), tmp_path)


def demonstrations(environment_spec):
    environment = acmekit.make_environment("acmekit.testing:Match")
    first = environment.reset()
    return [[(None, first), (first.observation, environment.step(first.observation))]]


def test_demonstrations_without_masks_leave_the_agent_obeying_them(tmp_path):
    builder = SecondTableBuilder(DQNBuilder(DQNConfig(**TINY)), demonstrations=demonstrations)
    assert train(tiny(MaskedMatch, 60, builder), tmp_path).tables["second_table"]["samples"]
