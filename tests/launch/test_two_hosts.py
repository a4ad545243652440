"""Two network namespaces, joined only to each other, stand for two hosts."""

import contextlib
import os
import secrets
import shutil
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest
from helpers import ENGINES, MATCH, TINY_FLAGS, read, started, wait_until
from nodes import assert_is_in_no_file, errors_once_ended, task_in

from acmekit.replay import has_reverb

DRIVER, WORKER = "10.213.0.1", "10.213.0.2"
pytestmark = [
    pytest.mark.long,
    pytest.mark.skipif(os.geteuid() != 0 or not shutil.which("ip"), reason="needs root and iproute2"),
    pytest.mark.timeout(300),
]


@pytest.fixture
def hosts(tmp_path):
    """The prefixes of a command on each. On the second, `tmp_path` is empty."""
    names = [f"acmekit-{os.getpid()}-{side}" for side in "ab"]

    def ip(*arguments):
        return subprocess.run(["ip", *arguments], check=True, capture_output=True, text=True).stdout

    def remove(name):
        for pid in ip("netns", "pids", name).split():
            with contextlib.suppress(ProcessLookupError):
                os.kill(int(pid), signal.SIGKILL)
        ip("netns", "delete", name)

    with contextlib.ExitStack() as stack:
        for name in names:
            try:
                ip("netns", "add", name)
            except subprocess.CalledProcessError as error:
                pytest.skip(f"cannot create a network namespace: {error.stderr}")
            stack.callback(remove, name)
        ip("link", "add", "wire", "netns", names[0], "type", "veth", "peer", "name", "wire", "netns", names[1])
        for name, address in zip(names, (DRIVER, WORKER), strict=True):
            ip("-n", name, "address", "add", f"{address}/24", "dev", "wire")
            for device in ("lo", "wire"):
                ip("-n", name, "link", "set", device, "up")
        hide = ["sh", "-c", 'mount -t tmpfs none "$0" && exec "$@"', str(tmp_path)]
        yield ["ip", "netns", "exec", names[0]], ["ip", "netns", "exec", names[1], *hide]


@pytest.fixture
def token(monkeypatch):
    monkeypatch.setenv("ACMEKIT_REPLAY_TOKEN", secrets.token_hex())
    return os.environ["ACMEKIT_REPLAY_TOKEN"]


@pytest.mark.stack  # It runs on Reverb where that is installed.
def test_act_trains_from_another_host_only_with_listen_all(hosts, token, tmp_path):
    (here, there), out = hosts, tmp_path / "run"
    knock = f"import socket; socket.create_connection(({DRIVER!r}, 7000), 5)"
    learn = ["learn", "dqn", MATCH, *TINY_FLAGS, "--replay", ENGINES[0]]
    with started(*learn, "--out", out, "--steps", 500, prefix=here) as learner:
        with started("serve", out, "--port", 7000, prefix=here):
            wait_until(lambda: read(out, "nodes/address"))
            assert (
                "ConnectionRefusedError"
                in subprocess.run([*there, sys.executable, "-c", knock], capture_output=True, text=True).stderr
            )
        act = ["act", "dqn", MATCH, "--address", f"{DRIVER}:7000", "--connect-seconds", 200]
        with started("serve", out, "--port", 7000, "--listen-all", prefix=here) as server:
            if not has_reverb():
                with started(*act, prefix=there, env=os.environ | {"ACMEKIT_REPLAY_TOKEN": "another"}) as stranger:
                    assert "refused this node's token" in stranger.communicate()[1] and stranger.returncode == 2
            with started(*act, prefix=there) as actor:
                outputs = errors_once_ended(out, learner, actor, server)
    assert ("no authentication" if has_reverb() else f"refused a connection from {WORKER}") in outputs[2]
    assert read(out, "summary")["learner_steps"] > 50
    assert_is_in_no_file(token, out)


def test_ray_carries_the_users_files_to_a_host_that_cannot_see_them(hosts, tmp_path):
    (here, there), out = hosts, tmp_path / "run"
    ray = (str(Path(sys.executable).with_name("ray")), "start", "--block", "--object-store-memory=80000000")
    with tempfile.TemporaryDirectory(prefix="ray", dir="/tmp", ignore_cleanup_errors=True) as home:
        # With this file Ray does not ask the cloud providers' metadata addresses where it runs.
        Path(home, "ray_bootstrap_config.yaml").write_text("{}")
        options = {
            "env": os.environ
            | {"HOME": home, "RAY_TMPDIR": home, "RAY_USAGE_STATS_ENABLED": "0", "PYTHONUNBUFFERED": "1"}
        }
        options["env"] |= {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": secrets.token_hex()}
        head = ["--head", "--num-cpus=0", "--include-dashboard=false", f"--node-ip-address={DRIVER}"]
        worker = [f"--address={DRIVER}:6379", "--num-cpus=1", f"--node-ip-address={WORKER}"]
        train = [
            "train",
            *task_in(tmp_path),
            "--out",
            out,
            "--steps",
            500,
            "--replay",
            ENGINES[0],
            "--launcher",
            "ray",
            "--ray-address",
            f"{DRIVER}:6379",
        ]
        with contextlib.ExitStack() as stack:
            for arguments, prefix in ((head, here), (worker, there)):
                node = stack.enter_context(started(*arguments, prefix=prefix, program=ray, **options))
                assert any("runtime started" in line for line in node.stdout), node.stderr.read()
            with started(*train, prefix=here, **options) as refused:
                assert "add --listen-all" in refused.communicate()[1] and refused.returncode == 2
            token = options["env"]["ACMEKIT_REPLAY_TOKEN"] = secrets.token_hex()  # Only the driver has it.
            with started(*train, "--listen-all", prefix=here, **options) as driver:
                errors = driver.communicate()[1]
    assert driver.returncode == 0, errors
    assert read(out, "summary")["learner_steps"] > 50 and "sees False" in (out / "logs/actor_0.log").read_text()
    assert_is_in_no_file(token, out)
