"""A run packs its Reverb tables unasked only where no user's code can see them."""

import functools
import types

import pytest
from helpers import TINY, needs_reverb, read, tiny, train

from acmekit import builders
from acmekit.builders import DQNBuilder, DQNConfig, SecondTableBuilder, WrapperBuilder
from acmekit.distributed.replay_privacy import packs_replay
from acmekit.launch.preparation import prepare
from acmekit.reports.diagnosis import diagnose
from acmekit.runs import RunDirectory

pytestmark = needs_reverb


def overriding(name, base=DQNBuilder):
    original = getattr(base, name)

    @functools.wraps(original)
    def method(self, *arguments, **keywords):
        return original(self, *arguments, **keywords)

    return type("Own", (base,), {name: method})


def with_attribute(name, make_value):
    builder = DQNBuilder()
    setattr(builder, name, make_value(builder))
    return builder


def packs(out, builder=None, **options):
    return packs_replay(prepare(tiny(builder=builder), out, False, options))


@pytest.mark.parametrize(
    "builder",
    [
        DQNBuilder(),
        builders.R2D2Builder(),
        overriding("make_loss")(),
        overriding("make_networks")(),
        overriding("make_parts", WrapperBuilder)(SecondTableBuilder(DQNBuilder())),
    ],
)
def test_tables_that_only_acmekit_sees_are_packed_unless_forbidden(builder, tmp_path):
    assert packs(tmp_path, builder)
    assert not packs(tmp_path, builder, pack_replay=False)


@pytest.mark.parametrize(
    "builder",
    [
        overriding("make_replay_tables")(),
        overriding("make_adder")(),
        overriding("make_actor")(),
        overriding("make_dataset_iterator")(),
        overriding("make_learner")(),
        overriding("make_second_iterator", SecondTableBuilder)(DQNBuilder()),
        WrapperBuilder(WrapperBuilder(overriding("make_adder")())),
        with_attribute("make_adder", lambda builder: types.MethodType(lambda *_: None, builder)),
        with_attribute("make_learner", lambda _: WrapperBuilder(overriding("make_learner")()).make_learner),
    ],
)
def test_tables_that_a_builder_of_ones_own_sees_are_packed_only_on_request(builder, tmp_path):
    assert not packs(tmp_path, builder)
    assert packs(tmp_path, builder, pack_replay=True)


@pytest.mark.parametrize("options", [{"launcher": "manual"}, {"listen_all": True}, {"save_replay": True}], ids=str)
def test_tables_that_other_programs_may_reach_are_not_packed(options, tmp_path):
    assert not packs(tmp_path, **options)


@pytest.mark.slow
def test_a_run_that_was_packed_resumes_with_a_builder_that_reads_the_table_itself(tmp_path):
    train(tiny(), tmp_path)
    assert diagnose(RunDirectory(tmp_path)).pack_replay is True
    assert read(tmp_path, "config")["options"]["pack_replay"] is None

    builder, seen = DQNBuilder(DQNConfig(**TINY)), []

    def make_dataset_iterator(client):
        seen.append(client.server_info()["priority_table"].signature)
        return DQNBuilder.make_dataset_iterator(builder, client)

    builder.make_dataset_iterator = make_dataset_iterator
    train(tiny(steps=300, builder=builder), tmp_path, resume=True)
    assert seen[0].action.shape == ()
    assert diagnose(RunDirectory(tmp_path)).pack_replay is False
