"""A run is on the memory engine, closed to other users, unless Reverb is asked for or needed."""

import contextlib
import stat

import numpy as np
import psutil
import pytest
from helpers import MATCH, TINY, TINY_FLAGS, left_to_3_13, needs_reverb, read, started, tiny, train, wait_until
from nodes import errors_once_ended, not_on_3_10

from acmekit import UsageError, replay
from acmekit.builders import DQNBuilder, DQNConfig
from acmekit.launch import ray_cluster
from acmekit.launch.preparation import prepare
from acmekit.replay.served.client import ServedClient
from acmekit.replay.served.link import Endpoint
from acmekit.runs.options import RunOptions
from acmekit.system.stopping import Stop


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


def assert_keeps_out_strangers(out):
    (address,) = wait_until(lambda: read(out, "nodes/address"))["addresses"]
    with contextlib.closing(ServedClient(Endpoint(address))) as stranger, pytest.raises(UsageError, match="a token"):
        stranger.reset("priority_table")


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
@pytest.mark.parametrize("launcher", ["single", pytest.param("processes", marks=[pytest.mark.slow, not_on_3_10])])
def test_a_table_that_only_reverb_can_run_gets_it_unless_memory_was_asked_for(launcher, tmp_path):
    with pytest.raises(UsageError, match="other than numbers"):
        train(with_text_table(), tmp_path, replay="memory")
    result = train(with_text_table(), tmp_path, launcher=launcher, eval_episodes=0)
    assert (result.status, result.replay) == ("finished", "reverb")
    assert read(tmp_path, "config")["options"]["replay"] == "reverb"


@needs_reverb
@pytest.mark.parametrize("is_packed", [False, True])
def test_a_run_that_was_saved_on_reverb_stays_there_with_its_items(is_packed, tmp_path):
    train(tiny(steps=20), tmp_path, replay="reverb", pack_replay=is_packed, save_replay=True, eval_episodes=0)
    result = train(tiny(steps=25), tmp_path, resume=True, pack_replay=not is_packed, eval_episodes=0)
    assert result.replay == "reverb" and result.tables["priority_table"]["size"] > 20


@left_to_3_13
@pytest.mark.slow
def test_a_launcher_makes_a_token_that_only_its_nodes_know(tmp_path):
    with started(
        "train", "dqn", MATCH, *TINY_FLAGS, "--launcher", "processes", "--steps", 10**9, "--out", tmp_path
    ) as run:
        assert_keeps_out_strangers(tmp_path)
        wait_until(lambda: read(tmp_path, "status").get("learner_steps"))
        run.terminate()
        assert run.wait(60) == 143


@left_to_3_13
@pytest.mark.slow
def test_nodes_started_by_hand_share_a_token_through_a_file_that_only_their_user_reads(tmp_path):
    with (
        started("learn", "dqn", MATCH, *TINY_FLAGS, "--out", tmp_path, "--steps", 100) as learner,
        started("serve", tmp_path) as server,
    ):
        assert_keeps_out_strangers(tmp_path)
        path = tmp_path / "nodes/token"
        token = path.read_text()
        assert stat.S_IMODE(path.stat().st_mode) == 0o600
        with started("act", "dqn", MATCH, "--run", tmp_path) as actor:
            errors = errors_once_ended(tmp_path, learner, server, actor)
    assert token not in "".join(errors)
    assert not [path for path in tmp_path.rglob("*") if path.is_file() and token.encode() in path.read_bytes()]


@pytest.mark.slow
def test_a_local_ray_refuses_a_client_without_its_token():
    import ray

    grpc = pytest.importorskip("grpc")
    with ray_cluster.connected(RunOptions(launcher="ray"), Stop()):
        address = ray.get_runtime_context().gcs_address
        channel = grpc.insecure_channel(address, [("grpc.enable_http_proxy", 0)])
        with channel, pytest.raises(grpc.RpcError) as refusal:
            channel.unary_unary("/ray.rpc.NodeInfoGcsService/GetClusterId")(b"", timeout=20)
        assert refusal.value.code() == grpc.StatusCode.UNAUTHENTICATED
        token = ray._raylet.AuthenticationTokenLoader.instance().get_raw_token()
        assert not any(token in " ".join(child.cmdline()) for child in psutil.Process().children(recursive=True))
