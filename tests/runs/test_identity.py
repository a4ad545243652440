import dataclasses

import pytest
from helpers import FIXTURES

from acmekit.runs import RunDirectory
from acmekit.runs.config import RunConfig
from acmekit.runs.identity import Aspect, Difference, Identity, has_work_left
from acmekit.runs.summary import RunResult

CONFIG = RunConfig.read(RunDirectory(FIXTURES / "dqn"))
SAVED = Identity.of(CONFIG)


def with_options(**changes):
    return Identity.of(dataclasses.replace(CONFIG, options=dataclasses.replace(CONFIG.options, **changes)))


@pytest.mark.parametrize(
    ("change", "aspect"),
    [
        ({"agent": "OtherBuilder"}, Aspect.AGENT),
        ({"environment": "Other-v0"}, Aspect.ENVIRONMENT),
        ({"specs": {"observations": "other"}}, Aspect.SPECS),
        ({"settings": SAVED.settings | {"discount": 0.123}}, Aspect.SETTINGS),
        ({"environment_arguments": {"gravity": 2}}, Aspect.SETTINGS),
        ({"seed": SAVED.seed + 1}, Aspect.SEED),
        ({"launch": SAVED.launch | {"num_envs": 99}}, Aspect.LAUNCH),
        ({"steps": SAVED.steps + 1}, Aspect.BUDGET),
        ({"stop_at_return": 3.0}, Aspect.BUDGET),
    ],
)
def test_a_change_shows_in_its_own_aspect_alone(change, aspect):
    changed = dataclasses.replace(SAVED, **change)
    assert [each for each in Aspect if SAVED.differences(changed, each)] == [aspect]


def test_recorded_options_are_read_even_where_a_flag_would_refuse_them():
    content = CONFIG.to_json()
    content["options"]["num_envs"] = 10**6  # A builder's own default has no upper limit.
    assert Identity.of(RunConfig.from_json(content)).launch["num_envs"] == 10**6


def test_a_difference_has_the_name_and_both_values():
    changed = dataclasses.replace(SAVED, settings=SAVED.settings | {"discount": 0.123})
    assert SAVED.differences(changed, *Aspect) == [Difference("discount", SAVED.settings["discount"], 0.123)]


def test_a_setting_that_the_saved_run_did_not_record_is_no_difference():
    assert not SAVED.differences(dataclasses.replace(SAVED, settings=SAVED.settings | {"newer": 1}), *Aspect)


def test_only_options_that_change_what_is_learned_make_another_run():
    assert with_options(progress=False, checkpoint_minutes=1.0, eval_episodes=3) == SAVED
    assert with_options(num_envs=99).without_seed() != SAVED.without_seed()
    assert dataclasses.replace(SAVED, seed=99).without_seed() == SAVED.without_seed()


def test_a_run_has_work_left_until_it_has_finished_what_is_now_asked():
    longer = dataclasses.replace(SAVED, steps=SAVED.steps + 1)
    finished = RunResult("finished", "single", "memory", actor_steps=SAVED.steps)
    early = dataclasses.replace(finished, actor_steps=1, stopped_early=True)

    assert has_work_left(SAVED, None, SAVED)
    assert has_work_left(SAVED, dataclasses.replace(finished, status="stopped"), SAVED)
    assert not has_work_left(SAVED, finished, SAVED)
    assert has_work_left(SAVED, finished, longer)
    assert not has_work_left(SAVED, early, SAVED)
    assert has_work_left(SAVED, early, with_options(stop_at_return=1e9))
