"""The documented names, the flags and the JSON keys of a release stay. Additions pass; removals and renames fail.

scripts/record-release wrote the records in tests/fixtures/release-*. Never rewrite them.
"""

import importlib
import pkgutil

import pytest
from helpers import needs_reverb
from released import outputs, specimens
from released.specimens import read

from acmekit import builders, losses, replay

each_release = pytest.mark.parametrize("release", specimens.RELEASES, ids=lambda path: path.name)
AGENTS = ["DQN", "IMPALA", "MADDPG", "R2D2", "SAC"]


def flags_of(release):
    """The recorded flags and choices, without their defaults."""
    recorded = read(release / "flags.json")
    return {command: [flag.partition(" [")[0] for flag in flags] for command, flags in recorded.items()}


def test_a_release_is_recorded():
    assert specimens.RELEASES


@pytest.mark.parametrize("recorded", specimens.recorded("names.json"))
def test_every_documented_name_keeps_its_import_path(recorded):
    for package, names in read(recorded).items():
        assert not set(names) - set(importlib.import_module(package).__all__), package
        for path in (f"{package}:{name}" for name in names):
            if path != "acmekit.replay:Client" or replay.has_reverb():
                pkgutil.resolve_name(path)


@pytest.mark.parametrize("name", ["cql", "distributional", "dqn", "impala", "maddpg", "ppo", "r2d2", "sac"])
def test_each_agents_terms_are_a_module_of_losses(name):
    assert importlib.import_module(f"acmekit.losses.{name}") is getattr(losses, name)


@pytest.mark.parametrize("agent", AGENTS)
def test_an_agent_keeps_the_module_path_that_runs_record(agent):
    module = importlib.import_module(f"acmekit.builders.{agent.lower()}")
    for name in (f"{agent}Builder", f"{agent}Config"):
        assert getattr(module, name) is getattr(builders, name)


def test_selectors_and_limiters_take_reverbs_arguments_on_every_stack():
    selectors, limiters = replay.selectors, replay.rate_limiters
    samplers = [getattr(selectors, name)() for name in ("Uniform", "Fifo", "Lifo", "MinHeap", "MaxHeap")]
    for sampler in [*samplers, selectors.Prioritized(0.5)]:
        replay.describe(replay.Table("t", sampler, selectors.Fifo(), 10, limiters.MinSize(min_size_to_sample=1)))
    for limiter in [
        limiters.SampleToInsertRatio(samples_per_insert=2.0, min_size_to_sample=3, error_buffer=10.0),
        limiters.Queue(size=5),
        limiters.Stack(size=5),
    ]:
        assert isinstance(limiter, limiters.RateLimiter)
        assert replay.describe(replay.Table("t", selectors.Fifo(), selectors.Fifo(), 10, limiter)).has_ratio


@needs_reverb
def test_tables_and_clients_are_reverbs_where_it_is_installed():
    ours = (replay.Table, replay.selectors, replay.rate_limiters)
    reverb = importlib.import_module("reverb")
    assert ours == (reverb.Table, reverb.selectors, reverb.rate_limiters)
    assert issubclass(replay.Client, reverb.Client)


@each_release
def test_every_command_keeps_its_flags_and_choices(release):
    assert outputs.breaks(flags_of(release), outputs.commands()) == []


@each_release
@pytest.mark.parametrize("command", ["act", "check", "learn", "sweep", "tables"])
def test_the_other_commands_that_name_an_agent_take_its_flags(command, release):
    flags = flags_of(release)
    recorded = {agent: flags[f"train {agent}"] for agent in outputs.TASKS}
    assert outputs.breaks(recorded, {agent: outputs.added_by_agent(command, agent) for agent in recorded}) == []


@each_release
def test_list_and_tables_keep_their_keys(release):
    assert outputs.breaks(read(release / "listings.json"), outputs.listings()) == []


@pytest.mark.timeout(300)
@pytest.mark.parametrize("name", specimens.runs_to_test(*specimens.MEMORY_RUNS, "lockstep"))
def test_a_new_run_keeps_its_keys_columns_and_builder_reference(name, tmp_path):
    specimens.train(name, tmp_path)
    current = outputs.of_run(tmp_path)
    reference = read(tmp_path / "config.json")["builder"]["reference"]
    for release in specimens.RELEASES:
        folder = specimens.folder_of(name, release)
        assert outputs.breaks(read(folder / f"{name}.outputs.json"), current) == []
        assert reference == read(folder / name / "config.json")["builder"]["reference"]
