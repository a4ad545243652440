"""How two runs' records differ, and what of a record other hosts are told."""

import dataclasses
import json

import pytest
from helpers import FIXTURES, read

from acmekit.runs import RunDirectory
from acmekit.runs.record import Aspect, Difference, FactoryRecord, RunRecord

SAVED = RunRecord.read(RunDirectory(FIXTURES / "dqn"))


def changed(part=None, **changes):
    """The saved record with changes to its own fields, or to those of one part."""
    if part is None:
        return dataclasses.replace(SAVED, **changes)
    return dataclasses.replace(SAVED, **{part: dataclasses.replace(getattr(SAVED, part), **changes)})


def with_settings(**settings):
    return changed("builder", config=SAVED.builder.config | settings)


@pytest.mark.parametrize(
    ("new", "aspect"),
    [
        (changed("builder", name="OtherBuilder"), Aspect.AGENT),
        (changed("environment", name="Other-v0"), Aspect.ENVIRONMENT),
        (changed("builder", source={"file": "a.py", "sha256": "a"}), Aspect.CODE),
        (changed(specs={"observations": "other"}), Aspect.SPECS),
        (with_settings(discount=0.123), Aspect.SETTINGS),
        (changed("environment", arguments={"gravity": 2}), Aspect.SETTINGS),
        (changed(seed=SAVED.seed + 1), Aspect.SEED),
        (changed("options", num_envs=99), Aspect.LAUNCH),
        (changed(steps=SAVED.steps + 1), Aspect.BUDGET),
        (changed("options", stop_at_return=3.0), Aspect.BUDGET),
    ],
)
def test_a_change_shows_in_its_own_aspect_alone(new, aspect):
    assert [each for each in Aspect if SAVED.differences(new, each)] == [aspect]


def test_a_difference_has_the_name_and_both_values():
    expected = Difference("discount", SAVED.builder.config["discount"], 0.123)
    assert SAVED.differences(with_settings(discount=0.123), *Aspect) == [expected]


def test_a_setting_that_the_saved_run_did_not_record_is_no_difference():
    assert not SAVED.differences(with_settings(newer=1), *Aspect)


def test_only_options_that_change_what_is_learned_make_another_run():
    shown_otherwise = changed("options", progress=False, checkpoint_minutes=1.0, eval_episodes=3)
    assert shown_otherwise.without_seed() == changed(seed=99).without_seed() == SAVED.without_seed()
    assert changed("options", num_envs=99).without_seed() != SAVED.without_seed()


def test_recorded_options_are_read_even_where_a_flag_would_refuse_them():
    content = SAVED.to_json()
    content["options"]["num_envs"] = 10**6  # A builder's own default has no upper limit.
    assert RunRecord.from_json(content).options.num_envs == 10**6


def test_the_file_has_every_key_that_it_had():
    stored, written = read(FIXTURES / "dqn", "config"), SAVED.to_json()
    assert stored.keys() <= written.keys() and stored["builder"].keys() <= written["builder"].keys()


def test_a_shareable_record_has_no_text_or_paths_and_compares_as_the_record_does():
    source = {"file": "/hush/task.py", "sha256": "a", "git_commit": None, "relative": "../hush/task.py"}
    partial = "(('hush',), {'key': 'hush', 'high': 1e999, 'token': 'env:inf'})"
    wrapper = FactoryRecord(reference="/hush/task.py:wrap", partial=partial, source=source)
    environment = FactoryRecord("/hush/task.py:make", {"dsn": "hush", "size": 3}, source=source)
    options = dataclasses.replace(SAVED.options, name="hush", wandb="hush")
    record = changed(environment=environment, eval_environment=environment, wrappers=[wrapper], options=options)

    text = json.dumps(record.shareable().to_json())
    received = RunRecord.from_json(json.loads(text))
    assert "hush" not in text and received.environment.arguments["size"] == 3
    assert not received.differences(record, *Aspect)
