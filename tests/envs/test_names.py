"""The spellings of an id, Atari's arguments, and frames for a video."""

import sys
import types

import gymnasium
import numpy as np
import pytest
from awkward import Lamps

from acmekit import UsageError, make_environment
from acmekit.cli.request import make_parser, read_request
from acmekit.envs import NamedEnvironment, adapt, make_batch


@pytest.mark.parametrize("name", ["ale_py:ALE/Pong-v5", "ALE/Pong"])
def test_every_spelling_of_a_game_is_preprocessed_and_has_its_preset(name):
    assert make_environment(name).observation_spec().shape == (4, 84, 84)
    presets = [read_request(make_parser("train"), ["dqn", each]).resolved.preset for each in (name, "ALE/Pong-v5")]
    assert presets[0] == presets[1] is not None


@pytest.mark.parametrize("name", ["Spelled-v3", "Spelled"])
def test_a_file_may_register_an_id(name, tmp_path):
    (tmp_path / "ids.py").write_text("import gymnasium\ngymnasium.register('Spelled-v3', 'awkward:Lamps')\n")
    try:
        assert isinstance(make_environment(f"{tmp_path}/ids.py:{name}").original.unwrapped, Lamps)
    finally:
        gymnasium.registry.pop("Spelled-v3", None)


@pytest.mark.parametrize("name", ["CartPole-v1", "CartPole", "ALE/Pong-v5", "Pong-v4", "acmekit/StatelessCartPole-v0"])
def test_a_module_is_not_given_another_librarys_id(name):
    with pytest.raises(UsageError, match="json does not register"):
        make_environment(f"json:{name}")


def test_each_file_keeps_the_id_that_it_registered(tmp_path, monkeypatch):
    monkeypatch.setitem(gymnasium.registry, "CartPole-v1", gymnasium.spec("CartPole-v1"))
    entry_point = gymnasium.spec("CartPole-v1").entry_point
    for limit in (3, 4):
        call = f"gymnasium.register('CartPole-v1', '{entry_point}', max_episode_steps={limit})"
        (tmp_path / f"ids{limit}.py").write_text(f"import gymnasium\n{call}\n")
    with pytest.warns(UserWarning, match="Overriding"):
        built = [make_environment(f"{tmp_path}/ids{limit}.py:CartPole-v1") for limit in (3, 4, 3)]
    assert [each.original.spec.max_episode_steps for each in built] == [3, 4, 3]


def test_an_id_that_both_have_is_that_of_the_package_named(monkeypatch):
    gym = types.ModuleType("gym")
    gym.spec = lambda name: types.SimpleNamespace(entry_point="gym.envs.classic_control:CartPoleEnv")
    gym.make = lambda name: Lamps()
    monkeypatch.setitem(sys.modules, "gym", gym)
    assert isinstance(make_environment("gym:CartPole-v1").original, Lamps)
    assert make_environment("gymnasium:CartPole-v1").original.spec.id == "CartPole-v1"


def test_a_game_may_be_seen_as_its_ram_and_its_time_limit_counts_steps():
    assert make_environment("ALE/Pong-v5", obs_type="ram").observation_spec().shape == (128,)
    game = make_environment("ALE/Pong-v5", max_episode_steps=8)
    assert [game.step(0).last() for _ in range(9)] == [False] * 8 + [True]


def test_an_ids_own_arguments_hold_for_any_number_of_copies():
    make_environment("ALE/Pong-v5")
    settings = gymnasium.spec("ALE/Pong-v5").kwargs | {"full_action_space": True, "max_num_frames_per_episode": 40}
    gymnasium.register("FullPong-v0", "ale_py.env:AtariEnv", kwargs=settings)
    try:
        for size in (1, 4):
            batch = make_batch(NamedEnvironment("FullPong-v0"), range(size))
            batch.reset()
            ends = [batch.step(np.zeros(size, np.int32))[0].last[0] for _ in range(10)]
            assert batch.spaces.environment_spec().actions.num_values == 18 and ends == [False] * 9 + [True]
            batch.close()
    finally:
        del gymnasium.registry["FullPong-v0"]


def test_frames_come_from_a_simulator_inside_a_game_and_past_any_physics_attribute(monkeypatch):
    from pettingzoo.sisl.pursuit import pursuit

    class Drawn(Lamps):
        physics = "newtonian"
        render_mode = "rgb_array"

        def render(self):
            return np.zeros((4, 6, 3), np.uint8)

    monkeypatch.setenv("SDL_VIDEODRIVER", "dummy")
    for environment in (adapt(pursuit.parallel_env()), adapt(Drawn())):
        environment.reset()
        assert environment.render().shape[2] == 3
