"""A run is on the memory engine unless Reverb is asked for or needed."""

import numpy as np
import pytest
from helpers import TINY, needs_reverb, read, tiny, train

from acmekit import UsageError, replay
from acmekit.builders import DQNBuilder, DQNConfig
from acmekit.launch.runner import prepare


class Declaring(DQNBuilder):
    needs_reverb = True


class Asking(DQNBuilder):
    def make_dataset_iterator(self, replay_client):
        replay_client.server_info()
        return super().make_dataset_iterator(replay_client)


def with_text_table():
    class WithText(DQNBuilder):
        def make_replay_tables(self, environment_spec, policy=None):
            notes = replay.recipes.uniform("notes", 9, np.array(b"", object))
            return [*super().make_replay_tables(environment_spec, policy), notes]

    return tiny(steps=20, builder=WithText(DQNConfig(**TINY)))


def engine_of(out, builder=None, **options):
    context = prepare(tiny(builder=builder), out, False, options)
    context.prebuilt.close()
    return context.options.replay


@pytest.mark.parametrize("launcher", ["single", "processes", "ray", "manual"])
def test_the_default_is_memory(launcher, tmp_path):
    assert engine_of(tmp_path, launcher=launcher) == "memory"


@needs_reverb
def test_launchpad_and_a_builder_that_says_so_get_reverb(tmp_path):
    assert engine_of(tmp_path, launcher="launchpad") == engine_of(tmp_path, Declaring()) == "reverb"
    assert engine_of(tmp_path, launcher="launchpad", replay="memory") == "memory"


def test_a_builder_that_needs_reverb_is_refused_the_memory_engine(tmp_path):
    with pytest.raises(UsageError, match="Declaring says needs_reverb = True"):
        engine_of(tmp_path, Declaring(), replay="memory")


def test_a_call_of_reverbs_own_is_refused_with_the_way_to_get_it(tmp_path):
    with pytest.raises(UsageError, match=r"server_info.*\n.*needs_reverb = True"):
        train(tiny(builder=Asking(DQNConfig(**TINY))), tmp_path / "run")
    assert not (tmp_path / "run").exists()


@needs_reverb
@pytest.mark.parametrize("launcher", ["single", pytest.param("processes", marks=pytest.mark.long)])
def test_a_table_that_only_reverb_can_run_gets_it_unless_memory_was_asked_for(launcher, tmp_path):
    with pytest.raises(UsageError, match="other than numbers"):
        train(with_text_table(), tmp_path, replay="memory")
    result = train(with_text_table(), tmp_path, launcher=launcher, eval_episodes=0)
    assert (result.status, result.replay) == ("finished", "reverb")
    assert read(tmp_path, "config")["options"]["replay"] == "reverb"


@needs_reverb
@pytest.mark.stack
@pytest.mark.parametrize("is_packed", [False, True])
def test_a_run_that_was_saved_on_reverb_stays_there_with_its_items(is_packed, tmp_path):
    train(tiny(steps=20), tmp_path, replay="reverb", pack_replay=is_packed, save_replay=True, eval_episodes=0)
    result = train(tiny(steps=25), tmp_path, resume=True, pack_replay=not is_packed, eval_episodes=0)
    assert result.replay == "reverb" and result.tables["priority_table"]["size"] > 20
