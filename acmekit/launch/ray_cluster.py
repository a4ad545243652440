"""Joins a Ray cluster, or starts a local one. All use of Ray's private names is here."""

import contextlib
import importlib
import logging
import os
import secrets
from collections.abc import Iterator
from unittest import mock

import psutil

from acmekit.errors import UsageError, one_line
from acmekit.replay.addresses import is_listening
from acmekit.runs.options import RunOptions
from acmekit.system.libraries import installed_version
from acmekit.system.processes import ProcessIdentity
from acmekit.system.stopping import Stop
from acmekit.system.threads import Worker
from acmekit.system.timers import Patience

_QUIET = {"logging_level": logging.ERROR, "log_to_driver": False}
_SMALLEST_OBJECT_STORE = 80 * 2**20
_JOIN_SECONDS = 120.0
_OTHER_RAY = "Install the Ray of acmekit's 'ray' extra, or start a cluster yourself and give --ray-address."

# Ray has no public switch for either. Only outside cluster mode does it bind to loopback; and even with the
# dashboard and usage reporting off, its API server would query the cloud providers' metadata addresses.
PRIVATE_SWITCHES: dict[str, object] = {
    "ray._private.ray_constants.ENABLE_RAY_CLUSTER": False,
    "ray._private.node.Node.start_api_server": lambda *_, **__: None,
}


@contextlib.contextmanager
def connected(options: RunOptions, stop: Stop) -> Iterator[list[ProcessIdentity]]:
    """A block in which this process is connected to Ray. A connection that the user has made stays open.

    It yields the agents of a cluster that it started. The rest of a local Ray dies with its driver, but they take up
    to a minute to notice.
    """
    import ray

    if ray.is_initialized():
        yield []
        return
    earlier_children = set(psutil.Process().children())
    with contextlib.ExitStack() as stack:
        # Ray installs signal handlers of its own, which the end of this block takes back.
        with stop.on_signals(), mock.patch.dict(os.environ, RAY_USAGE_STATS_ENABLED="0"):
            if options.ray_address:
                _join(options.ray_address, options.connect_seconds or _JOIN_SECONDS, stop)
                stack.callback(ray.shutdown)
            else:
                stack.callback(_reread_authentication)
                stack.callback(ray.shutdown)
                _start_local(options.num_actors)
        yield _agents(set(psutil.Process().children()) - earlier_children)


def _join(address: str, seconds: float, stop: Stop) -> None:
    import ray

    way_out = "Check --ray-address, and that this host is part of the cluster (`ray start`)."
    if address.startswith("ray://"):
        raise UsageError(f"Ray Client addresses are not supported, as replay runs on the driver's host.\n{way_out}")
    if address.rpartition(":")[2].isdecimal() and not is_listening(address):
        raise UsageError(f"no Ray cluster answers at {address}.\n{way_out}")
    patience = Patience(seconds)
    # In another thread, since Ray tries a silent address for many minutes, and ignores signals meanwhile.
    with contextlib.closing(Worker()) as worker:
        worker.submit(lambda: ray.init(address, **_QUIET))
        try:
            while not worker.wait(0.1):
                stop.check()
                if patience.is_over():
                    raise ConnectionError(f"it did not answer within {seconds:g} s (--connect-seconds)")
        except (ConnectionError, RuntimeError, ValueError, ray.exceptions.RayError) as error:
            raise UsageError(f"cannot join the Ray cluster at {address}: {one_line(error)}\n{way_out}") from None


def _reread_authentication() -> bool:
    """Has Ray take its mode and token from the environment again, and says whether it now demands a token."""
    core = importlib.import_module("ray._raylet")
    core.Config.initialize("")
    core.AuthenticationTokenLoader.instance().reset_cache()
    return core.get_authentication_mode() == core.AuthenticationMode.TOKEN


def _start_local(cpus: int) -> None:
    import ray

    # Without a token, as by default in Ray 2.60, the cluster would run the code of any user of this machine.
    variables = {
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
        "RAY_AUTH_MODE": "token",
        "RAY_AUTH_TOKEN": secrets.token_hex(),
    }
    with mock.patch.dict(os.environ, variables), contextlib.ExitStack() as stack:
        if not _reread_authentication():  # Ray itself reads the mode only when it is imported.
            raise UsageError(
                f"Ray {installed_version('ray')} would let other users into a local cluster.\n{_OTHER_RAY}"
            )
        for target, value in PRIVATE_SWITCHES.items():
            try:
                stack.enter_context(mock.patch(target, value))
            except (AttributeError, ImportError):
                raise UsageError(
                    f"Ray {installed_version('ray')} has no {target}, which keeps a local cluster off the network.\n"
                    f"{_OTHER_RAY}"
                ) from None
        ray.init(
            "local",
            include_dashboard=False,
            num_cpus=cpus,
            num_gpus=0,
            object_store_memory=_SMALLEST_OBJECT_STORE,
            **_QUIET,
        )


def _agents(new_children: set[psutil.Process]) -> list[ProcessIdentity]:
    agents = []
    for child in new_children:
        with contextlib.suppress(psutil.Error):
            if child.name() == "raylet":
                agents += [ProcessIdentity.of(agent) for agent in child.children()]
    return agents
