"""An on-policy run goes on without an actor that has stopped writing."""

import signal

import psutil
import pytest
from helpers import MATCH, left_to_3_13, read, rows, started, wait_until
from nodes import pid_of

from acmekit.training.weights import RolloutRequest


def test_the_actors_of_a_request_share_all_its_items_and_the_others_have_none():
    request = RolloutRequest("t", 8, actors=[0, 2, 5])
    assert [request.share_of(actor) for actor in range(6)] == [3, 0, 3, 0, 0, 2]


@left_to_3_13
@pytest.mark.slow
def test_a_frozen_actor_costs_one_timeout_and_has_a_share_again_once_it_is_back(tmp_path):
    flags = ["--launcher", "processes", "--num-actors", 2, "--unroll-length", 8, "--eval-every", 0]

    def rollouts():
        return (read(tmp_path, "status").get("on_policy") or {}).get("rollouts", 0)

    def steps_of_the_second():
        return max((int(row["steps"]) for row in rows(tmp_path, "actors") if row["actor"] == "1"), default=0)

    with started("train", "ppo", MATCH, "--out", tmp_path, "--steps", 10**9, *flags) as process:
        wait_until(lambda: rollouts() > 5 and steps_of_the_second())
        actor = psutil.Process(pid_of(tmp_path, "actor_1"))
        actor.send_signal(signal.SIGSTOP)
        try:
            wait_until(lambda: "did not come from actor 1" in (tmp_path / "logs/run.log").read_text())
            so_far = rollouts()
            wait_until(lambda: rollouts() > so_far + 20, seconds=60)  # With a timeout for each, they would take 200 s.
            steps = steps_of_the_second()
        finally:
            actor.send_signal(signal.SIGCONT)
        wait_until(lambda: steps_of_the_second() > steps + 2000)
        process.terminate()
        process.wait()
    assert {float(row["policy_lag"]) for row in rows(tmp_path, "learner")} == {0}
