"""What an environment returns is checked against what it declared."""

import collections
import json

import dm_env
import gymnasium
import jax
import numpy as np
import pytest
from awkward import Lamps
from gymnasium import spaces
from helpers import ENGINES, Sampled, rows, tiny, train
from hypothesis import given
from hypothesis import strategies as st

import acmekit
from acmekit import RunError, UsageError
from acmekit.builders import SACBuilder
from acmekit.envs import Space, adapt, make_batch
from acmekit.specs import zeros
from acmekit.types import row

INTEGERS = ["int8", "uint8", "int16", "uint16", "int32", "uint32", "int64", "uint64"]
SHAPES = st.sampled_from([(), (1,), (3,), (2, 2)])


@st.composite
def integer_boxes(draw):
    limits = np.iinfo(draw(st.sampled_from(INTEGERS)))
    ends = st.integers(max(limits.min, -(2**62)), min(limits.max, 2**62))
    low, high = sorted([draw(ends), draw(ends)])
    return spaces.Box(low, high, draw(SHAPES), limits.dtype)


LEAVES = st.one_of(
    integer_boxes(),
    st.builds(spaces.Box, st.just(-6e4), st.just(6e4), SHAPES, st.sampled_from([np.float16, np.float32, np.float64])),
    st.builds(spaces.Discrete, st.integers(1, 9), start=st.sampled_from([0, -3, 2**40])),
    st.builds(spaces.MultiDiscrete, st.just([3, 200]), dtype=st.sampled_from([np.uint8, np.int64])),
    st.builds(spaces.MultiBinary, st.integers(1, 3)),
)
SPACES = st.recursive(
    LEAVES,
    lambda children: (
        st.lists(children, min_size=1, max_size=2).map(spaces.Tuple)
        | st.dictionaries(st.sampled_from("ab"), children, min_size=1).map(spaces.Dict)
        | st.dictionaries(st.sampled_from([2, 10]), children, min_size=1).map(spaces.Dict)
    ),
    max_leaves=4,
)


@given(SPACES, st.integers(0, 99))
def test_a_legal_value_changes_by_no_more_than_float32_rounding(original, seed):
    original.seed(seed)
    value = original.sample()
    space = Space.from_json(json.loads(json.dumps(Space.of(original).to_json())))
    encoded = space.encode(value)
    for leaf, spec, before, after in zip(
        *map(jax.tree.leaves, (space.leaves, space.spec(), value, encoded)), strict=True
    ):
        spec.validate(after)
        expected = before if leaf.kind == "Box" else np.int64(before) - leaf.low
        assert np.array_equal(after, np.float32(expected) if after.dtype == np.float32 else expected)
        assert not np.shares_memory(before, after)


@given(LEAVES, st.sampled_from([0.5, 300, -200, 2**33, 1e20, np.nan, None, "1", 1j]))
def test_any_other_value_is_kept_or_refused_by_name(original, element):
    space = Space.of(spaces.Dict(reading=original))
    try:
        encoded = space.encode({"reading": np.full(original.shape, element)})["reading"]
    except RunError as error:
        assert "observation/reading" in str(error) and original.dtype.name in str(error)
        return
    assert isinstance(element, int | float)
    start = getattr(original, "start", 0)
    np.testing.assert_allclose(encoded.astype(float) + start, np.full(original.shape, element, float), rtol=1e-7)


@given(SPACES, st.integers(0, 99))
def test_an_action_comes_back_inside_its_space(original, seed):
    original.seed(seed)
    space = Space.of(original, is_action=True)
    is_integer_box = [leaf.kind == "Box" and "int" in leaf.dtype for leaf in jax.tree.leaves(space.leaves)]
    if not any(is_integer_box):
        assert original.contains(space.decode(space.encode(original.sample())))


@given(SPACES, st.booleans())
def test_an_action_has_the_types_that_its_space_samples(original, is_batched):
    def types(action):
        return jax.tree.map(lambda leaf: (type(leaf), leaf.dtype, leaf.shape), action)

    space = Space.of(original, is_action=True)
    sampled = (gymnasium.vector.utils.batch_space(original, 2) if is_batched else original).sample()
    action = zeros(space.spec(), 2) if is_batched else row(zeros(space.spec(), 2), 0)
    assert types(space.decode(action)) == types(sampled)


def test_fractions_in_a_byte_space_stop_the_run_with_field_value_and_space(tmp_path):
    class Dim(Lamps):
        def __init__(self):
            super().__init__()
            self.observation_space = spaces.Box(0, 255, self.observation_space.shape, np.uint8)

        def look(self):
            return 0.25 * super().look()

    with pytest.raises(RunError, match=r"at step 1 .*observation holds 0.25, .*uint8"):
        train(tiny(Dim), tmp_path, replay="memory")


def test_a_value_too_large_for_float32_is_named():
    with pytest.raises(RunError, match=r"observation holds -1e\+100.*Box of float64"):
        Space.of(spaces.Box(-np.inf, np.inf, (2,), np.float64)).encode(np.array([1.0, -1e100]))


def test_a_value_outside_its_box_and_an_undeclared_entry_are_warned_of(tmp_path, caplog):
    class Glaring(Lamps):
        steps = 0

        def look(self):
            self.steps += 1
            return super().look() * (7 if self.steps == 40 else 1)

    train(tiny(Glaring, 100), tmp_path, replay="memory", eval_episodes=0)
    assert "holds 7, outside its space (0 to 1)" in caplog.text
    Space.of(spaces.Dict(a=spaces.Discrete(2))).encode({"a": 1, "speed": 2})
    assert "['speed'], which its space lacks" in caplog.text


@pytest.mark.parametrize(
    ("place", "value", "fault"),
    [
        (1, None, "reward is None"),
        (1, "1.0", "reward is '1.0'"),
        (2, "False", "terminated is 'False'"),
        pytest.param(1, 10**400, "reward is a whole number too large", id="huge"),
    ],
)
def test_a_reward_or_flag_that_is_no_number_is_named(place, value, fault):
    class Odd(Lamps):
        def step(self, action):
            result = list(super().step(action))
            result[place] = value
            return tuple(result)

    environment = adapt(Odd())
    environment.reset()
    with pytest.raises(RunError, match=fault):
        environment.step(0)


@pytest.mark.parametrize(
    ("observation", "action", "words"),
    [
        (spaces.Discrete(2), spaces.Box(0, 3, (), np.int64), r"Box\(0, 3, \(\), int64\).*\n.*declare them as Discrete"),
        (spaces.Discrete(2), spaces.MultiBinary(3), r"MultiBinary\(3\).*\nUse impala"),
        (spaces.Dict(mission=spaces.Text(5)), spaces.Discrete(2), "observation/mission is Text.*\n.*FilterObservation"),
    ],
)
def test_a_refused_space_is_named_as_it_was_written_with_the_way_out(observation, action, words, tmp_path):
    with pytest.raises(UsageError, match=words):
        train(tiny(lambda: Sampled(observation, action), builder=SACBuilder()), tmp_path)


def test_actions_have_the_dtype_and_the_containers_of_their_spec():
    Action = collections.namedtuple("Action", "turn push")

    class Strict(dm_env.Environment):
        def observation_spec(self):
            return dm_env.specs.Array((), np.float32)

        def action_spec(self):
            return Action(dm_env.specs.DiscreteArray(3), [dm_env.specs.BoundedArray((1,), np.float64, 0, 1)])

        def reset(self):
            return dm_env.restart(0.0)

        def step(self, action):
            jax.tree.map(lambda spec, value: spec.validate(value), self.action_spec(), action)
            return dm_env.termination(float(action.turn), 0.0)

    environment = adapt(Strict())
    environment.reset()
    assert environment.step((np.int32(2), (np.float32([1]),))).reward == 2
    saved = Space.from_json(json.loads(json.dumps(environment.spaces.action.to_json())))
    assert saved.decode((1, ([0.5],))).push == [0.5]


def test_a_dictionary_with_integer_keys_trains_loads_and_exports(tmp_path):
    space = spaces.Dict({2: spaces.Box(0, 1, (1,)), 10: spaces.Discrete(2)})
    train(tiny(lambda: Sampled(space, spaces.Discrete(2)), 60), tmp_path, replay=ENGINES[0])
    experiment = tiny(Lamps)
    exported = jax.export.deserialize(bytearray(acmekit.export_policy(tmp_path, experiment)))
    action, _ = exported.call({"2": np.float32([0.5]), "10": np.int32(1)}, np.float32(0), np.zeros(1, np.float32))
    assert action == acmekit.load_policy(tmp_path, experiment)({2: [0.5], 10: 1})


@pytest.mark.parametrize("info", [["done"], "done", None, {"huge": 10**400, "time": np.timedelta64(1, "s")}])
def test_an_info_that_cannot_be_logged_is_skipped(info, tmp_path):
    class Chatty(Lamps):
        def extra(self):
            return info

    train(tiny(Chatty, 10), tmp_path, replay="memory", eval_episodes=0)
    assert [row["episode_length"] for row in rows(tmp_path, "episodes")] == ["5", "5"]


def test_an_entry_that_no_step_has_had_gets_no_column(tmp_path):
    class Costly(Lamps):
        steps = 0

        def extra(self):
            self.steps += 1
            return {"cost": 2} if self.steps == 3 else {}

    train(tiny(Costly, 10), tmp_path, replay="memory", eval_episodes=0, log_info=["cost", "cots"])
    episodes = rows(tmp_path, "episodes")
    assert [float(episode["cost_sum"]) for episode in episodes] == [2, 0] and "cots_sum" not in episodes[0]


@pytest.mark.parametrize("mode", ["NextStep", "SameStep"])
def test_a_vector_may_give_its_infos_as_a_list(mode):
    class Timed(Lamps):
        def extra(self):
            return {"time": self.time}

    vector = gymnasium.vector.SyncVectorEnv([Timed] * 2, autoreset_mode=mode)
    batch = make_batch(lambda: gymnasium.wrappers.vector.DictInfoToList(vector), [0])
    batch.reset()
    steps = [batch.step(np.zeros(2, np.int32))[0] for _ in range(5)]
    assert steps[-1].last.all() and batch.final_info(1) == {"time": 5}
