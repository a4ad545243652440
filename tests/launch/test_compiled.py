"""The compiled launcher: when it is chosen, and what a compiled run or sweep leaves in its directories."""

import dataclasses
import json
import signal

import jax
import jax_tasks
import numpy as np
import pytest
from helpers import TINY, TINY_FLAGS, read, rows, started, tiny, train, wait_until
from jax_tasks import ContinuousCue, Cue

import acmekit
from acmekit import UsageError
from acmekit.builders import DQNBuilder, DQNConfig, SACBuilder, SACConfig
from acmekit.cli import main
from acmekit.runs import RunDirectory

CUE = f"{jax_tasks.__file__}:Cue"
FLAGS = [*TINY_FLAGS, "--eval-episodes", "2"]


class Homebound(DQNBuilder):
    needs_host = True


def homebound():
    return tiny(Cue, 16, builder=Homebound(DQNConfig(**TINY)))


def weights(out):
    return jax.tree.leaves(RunDirectory(out).required_checkpoint().policy())


def log_of(out):
    return (out / "logs/run.log").read_text()


def test_a_jax_environment_is_compiled_by_default_and_all_records_say_so(tmp_path, capsys):
    assert main(["train", "dqn", CUE, *FLAGS, "--steps", "400", "--out", str(tmp_path)]) == 0
    assert "launcher compiled, replay device" in capsys.readouterr().err
    summary = read(tmp_path, "summary")
    assert (summary["status"], summary["launcher"], summary["replay"]) == ("finished", "compiled", "device")
    assert summary["actor_steps"] == 400 and summary["learner_steps"] > 0
    assert read(tmp_path, "config")["options"]["launcher"] == "compiled"

    assert main(["status", str(tmp_path), "--json"]) == 0
    status = json.loads(capsys.readouterr().out)
    assert (status["launcher"], status["replay"], list(status["nodes"])) == ("compiled", "device", ["process"])


@pytest.mark.parametrize(
    ("experiment", "options", "reason"),
    [
        (homebound(), {}, "Homebound needs the host"),
        (tiny(Cue, 16), {"compress_replay": True}, "compress_replay needs the host"),
    ],
)
def test_what_needs_the_host_runs_there_by_default_and_says_why(experiment, options, reason, tmp_path):
    result = train(experiment, tmp_path, eval_episodes=0, **options)

    assert (result.launcher, result.replay) == ("single", "memory")
    assert f"not compiled: {reason}" in log_of(tmp_path)


@pytest.mark.parametrize(
    ("experiment", "options", "cause"),
    [
        (homebound(), {}, "Homebound needs the host"),
        (tiny(), {}, "needs a JaxEnvironment"),
        (tiny(Cue), {"num_actors": 2}, "num_actors needs the host"),
        (tiny(Cue), {"env_workers": 2}, "env_workers needs the host"),
        (tiny(Cue), {"replay": "reverb"}, "replay reverb needs the host"),
        (tiny(Cue), {"share_environment": True}, "share_environment needs the host"),
    ],
)
def test_what_needs_the_host_is_refused_if_compiled_was_asked_for(experiment, options, cause, tmp_path):
    with pytest.raises(UsageError, match=f"{cause}.*\nLeave"):
        train(experiment, tmp_path / "run", launcher="compiled", **options)
    assert not (tmp_path / "run").exists()


def test_a_delayed_loss_leaves_the_mean_of_a_metric_as_it_is(tmp_path):
    units = []
    for period in (1, 4):
        config = SACConfig(**TINY | {"num_sgd_steps_per_step": 4}, policy_update_period=period, random_steps=400)
        train(tiny(ContinuousCue, 400, builder=SACBuilder(config)), tmp_path / str(period), eval_episodes=0)
        units.append(float(rows(tmp_path / str(period), "learner")[-1]["reward_unit"]))
    assert units[1] == pytest.approx(units[0], rel=0.2)


def test_tables_names_the_engine_that_would_run(capsys):
    def table(*flags):
        assert main(["tables", "dqn", CUE, *FLAGS, "--json", *flags]) == 0
        return json.loads(capsys.readouterr().out)[0]

    on_device = table()
    assert (on_device["engine"], table("--launcher", "single")["engine"]) == ("device", "memory")
    assert on_device["bytes_when_full"] == on_device["max_size"] * on_device["item_bytes"]


def test_a_run_moves_between_launchers_with_its_replay_and_otherwise_keeps_its_own(tmp_path):
    launchers, sizes = [], []
    for steps, options in [(200, {}), (240, {"launcher": "single"}), (280, {}), (400, {"launcher": "compiled"})]:
        result = train(tiny(Cue, steps), tmp_path, resume=True, eval_episodes=0, **options)
        launchers.append(result.launcher)
        sizes.append(result.tables["priority_table"]["size"])
        assert result.actor_steps == steps

    assert launchers == ["compiled", "single", "single", "compiled"]
    assert sizes == sorted(set(sizes)) and sizes[-1] > 350
    updates = [int(row["learner_steps"]) for row in rows(tmp_path, "learner")]
    assert updates == sorted(updates)


def test_evaluations_and_callbacks_come_on_time_and_can_finish_the_run(tmp_path):
    seen = []

    def callback(state):
        seen.append((state.step, state.evaluation is not None))
        return state.step >= 320

    result = train(tiny(Cue, 100_000), tmp_path, callbacks=callback, callback_every=80, eval_every=160)

    assert seen == [(80, False), (160, True), (240, False), (320, True)]
    assert result.stopped_early and result.metrics["evaluator"]["actor_steps"].tolist() == [160, 320]


def test_a_long_run_is_evaluated_twenty_times_unless_told_otherwise(tmp_path):
    acmekit.run(tiny(Cue, 10**7), tmp_path, eval_episodes=0, callbacks=lambda state: True, callback_every=80)

    assert read(tmp_path, "config")["options"]["eval_every"] == 500_000


def test_each_seed_of_a_sweep_is_the_run_that_it_would_have_been_alone(tmp_path):
    experiment = tiny(Cue, 200)
    results = acmekit.sweep(experiment, tmp_path / "sweep", [4, 7], eval_every=0, eval_episodes=2)
    alone = train(dataclasses.replace(experiment, seed=7), tmp_path / "alone")

    assert [result.launcher for result in results] == ["compiled", "compiled"]
    assert [read(result, "config")["seed"] for result in results] == [4, 7]
    np.testing.assert_equal(weights(results[1]), weights(alone))
    assert rows(results[0], "episodes") != rows(results[1], "episodes")
    log = log_of(tmp_path / "sweep/seed4")
    assert "training 2 seeds" in log and "seed 4" in log and "seed 7" not in log
    with pytest.raises(UsageError, match=r"discount 0\.99, not 0\.5"):
        acmekit.sweep(tiny(Cue, 200, discount=0.5), tmp_path / "sweep")


def test_a_seed_that_fails_or_is_locked_ends_no_other(tmp_path):
    def callback(state):
        if state.seed == 1:
            raise ArithmeticError("only this one")

    options = {"eval_episodes": 0, "callback_every": 80}
    with RunDirectory(tmp_path / "seed2").lock(), pytest.raises(ArithmeticError, match="only this one"):
        acmekit.sweep(tiny(Cue, 200), tmp_path, range(4), callbacks=callback, **options)
    statuses = [read(tmp_path / f"seed{seed}", "summary").get("status") for seed in range(4)]
    assert statuses == ["finished", "failed", None, "finished"]

    results = acmekit.sweep(tiny(Cue, 200), tmp_path, range(4), **options)
    assert [(result.status, result.actor_steps) for result in results] == [("finished", 200)] * 4


def test_ctrl_c_saves_every_seed(tmp_path):
    def interrupt(state):
        signal.raise_signal(signal.SIGINT)

    with pytest.raises(acmekit.Interrupted) as interrupted:
        acmekit.sweep(tiny(Cue, 10**9), tmp_path, [0, 1], callbacks=interrupt, callback_every=80, eval_episodes=0)

    assert interrupted.value.code == 130
    assert [result.status for result in interrupted.value.result] == ["stopped", "stopped"]
    for result in interrupted.value.result:
        assert result.checkpoints == [result.actor_steps]


def test_a_sweep_that_needs_the_host_trains_one_seed_after_another(tmp_path, capsys):
    acmekit.sweep(homebound(), tmp_path, [0], eval_episodes=0)
    assert capsys.readouterr().err.startswith("not compiled: Homebound needs the host")
    results = acmekit.sweep(homebound(), tmp_path, [0, 1], eval_episodes=0)

    assert [(result.status, result.launcher) for result in results] == [("finished", "single")] * 2


@pytest.mark.parametrize("seeds", [16, [], [-1], "01"])
def test_seeds_that_are_no_list_of_seeds_are_refused(seeds, tmp_path):
    with pytest.raises(UsageError, match="seed"):
        acmekit.sweep(tiny(Cue), tmp_path, seeds)


@pytest.mark.long
@pytest.mark.parametrize(("number", "ending"), [(signal.SIGINT, "stopped"), (signal.SIGKILL, None)])
def test_a_sweep_survives_a_signal_and_a_seed_resumes_alone(number, ending, tmp_path, capsys):
    sweep = ["sweep", "dqn", CUE, *FLAGS, "--checkpoint-every", "800", "--seeds", "0", "1", "--out", str(tmp_path)]
    outs = [tmp_path / "default" / name for name in ("seed0", "seed1")]
    with started(*sweep, "--steps", "1e9") as process:
        wait_until(lambda: all(RunDirectory(out).checkpoints.count() for out in outs))
        process.send_signal(number)
        process.wait(120)
    assert [read(out, "summary").get("status") for out in outs] == [ending] * 2

    steps = max(RunDirectory(out).checkpoints.newest_counts().actor_steps for out in outs) + 160
    assert main(["resume", str(outs[0]), "--steps", str(steps)]) == 0
    assert main([*sweep, "--steps", str(steps + 160)]) == 0
    assert "training 2 seeds" in capsys.readouterr().err
    for out in outs:
        assert acmekit.load_result(out).actor_steps == steps + 160 and "resuming" in log_of(out)


@pytest.mark.long
def test_a_compiled_run_resumes_in_several_processes_and_comes_back(tmp_path):
    assert main(["train", "dqn", CUE, *FLAGS, "--steps", "200", "--out", str(tmp_path)]) == 0
    assert main(["resume", str(tmp_path), "--steps", "400", "--launcher", "processes", "--num-actors", "2"]) == 0
    on_host = acmekit.load_result(tmp_path)
    assert main(["resume", str(tmp_path), "--steps", str(on_host.actor_steps + 80), "--launcher", "compiled"]) == 0

    result = acmekit.load_result(tmp_path)
    assert (on_host.launcher, on_host.replay, result.launcher) == ("processes", "memory", "compiled")
    assert result.learner_steps > on_host.learner_steps > 0
