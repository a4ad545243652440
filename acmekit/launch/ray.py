"""The Ray launcher. Actors are Ray actors on any host; the other nodes are processes on the driver's."""

import contextlib
import importlib
import importlib.util
import logging
import os
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from unittest import mock

import psutil

from acmekit import references
from acmekit.errors import UsageError, missing_extra, one_line
from acmekit.launch.experiment import Job
from acmekit.launch.monitor import logging_to_run
from acmekit.launch.nodes import actor, host, shipping
from acmekit.launch.nodes.link import ADDRESS_FILE, Finder, while_linked
from acmekit.launch.stopping import Stop
from acmekit.launch.supervisor import Node, Supervisor
from acmekit.replay.backend import load_reverb, native_output_to
from acmekit.replay.server import is_listening
from acmekit.runs import RunDirectory

_log = logging.getLogger(__name__)

_QUIET = {"logging_level": logging.ERROR, "log_to_driver": False}
_SMALLEST_OBJECT_STORE = 80 * 2**20


def launch(job: Job, stop: Stop) -> None:
    if importlib.util.find_spec("ray") is None:
        raise missing_extra("the Ray launcher", "ray")
    supervisor, sources = Supervisor(job), shipping.user_sources()

    earlier = set(psutil.Process().children())

    def start(name: str) -> Node:
        return _RayNode(job, name, supervisor.packed, sources) if name.startswith("actor") else supervisor.spawn(name)

    with stop.protected(), native_output_to(job.directory.log("ray")), _cluster(job, stop) as ray, stop.on_signals():
        own = ray.util.get_node_ip_address()
        others = sorted({node["NodeManagerAddress"] for node in ray.nodes() if node["Alive"]} - {own})
        if others and not job.options.listen_all:
            raise UsageError(
                f"the Ray cluster has other hosts ({', '.join(others[:3])}), and replay is closed to them.\n"
                "On a network that you trust, add --listen-all. Reverb has no authentication."
            )
        if (cpus := ray.cluster_resources().get("CPU", 0)) < job.options.num_actors:
            _log.warning(f"the Ray cluster has {cpus:g} CPUs, so not all {job.options.num_actors} actors can start yet")
        # A local Ray dies with its driver, except for its agents, which take up to a minute to notice.
        supervisor.claim(_raylets_children(earlier))
        supervisor.run(stop, start)


def _raylets_children(earlier: set[psutil.Process]) -> list[psutil.Process]:
    found = []
    for child in set(psutil.Process().children()) - earlier:
        with contextlib.suppress(psutil.Error):
            found += child.children() if child.name() == "raylet" else []
    return found


@contextlib.contextmanager
def _cluster(job: Job, stop: Stop) -> Iterator[Any]:
    import ray

    if ray.is_initialized():  # The user's own connection, which stays open.
        yield ray
        return
    try:
        with stop.on_signals(), mock.patch.dict(os.environ, RAY_USAGE_STATS_ENABLED="0"):
            _join(ray, job.options.ray_address) if job.options.ray_address else _start_local(ray, job)
        yield ray
    finally:
        ray.shutdown()


def _join(ray: Any, address: str) -> None:
    way_out = "Check --ray-address, and that this host is part of the cluster (`ray start`)."
    if address.startswith("ray://"):
        raise UsageError(f"Ray Client addresses are not supported, as replay runs on the driver's host.\n{way_out}")
    if address.rpartition(":")[2].isdecimal() and not is_listening(address):  # Ray would try for many minutes.
        raise UsageError(f"no Ray cluster answers at {address}.\n{way_out}")
    try:
        ray.init(address, **_QUIET)
    except (ConnectionError, RuntimeError, ValueError) as error:
        raise UsageError(f"cannot join the Ray cluster at {address}: {one_line(error)}\n{way_out}") from None


def _start_local(ray: Any, job: Job) -> None:
    # Ray has no public switch for either. Only outside cluster mode does it bind to loopback; and even with the
    # dashboard and usage reporting off, its API server would query the cloud providers' metadata addresses.
    with (
        mock.patch.dict(os.environ, RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0"),
        mock.patch("ray._private.ray_constants.ENABLE_RAY_CLUSTER", False),
        mock.patch("ray._private.node.Node.start_api_server"),
    ):
        resources = {"num_cpus": job.options.num_actors, "num_gpus": 0, "object_store_memory": _SMALLEST_OBJECT_STORE}
        ray.init("local", include_dashboard=False, **resources, **_QUIET)


class _RayNode:
    """The supervisor's view of one Ray actor."""

    def __init__(self, job: Job, name: str, packed: bytes, sources: dict[str, bytes]) -> None:
        import ray

        self._ray, self._directory, self._name, self._packed = ray, job.directory, name, packed
        remote: Any = ray.remote(num_cpus=1, max_concurrency=3, scheduling_strategy="SPREAD")(_RemoteActor)
        self._actor = remote.remote(name, sources)
        self._working: Any = None
        self._report = self._actor.report.remote()
        self._outcome: dict[str, Any] | None = None

    def outcome(self) -> dict[str, Any] | None:
        if self._working is None and (addresses := self._directory.read(ADDRESS_FILE).get("addresses")):
            self._working = self._actor.work.remote(self._packed, addresses)
        if self._outcome is None and self._ray.wait([self._report], timeout=0)[0]:
            try:
                self._take(self._ray.get(self._report))
                self._report = self._actor.report.remote()
            except self._ray.exceptions.RayError as error:
                self._outcome = {"error": " ".join(str(error).split()[:400]), "kind": "death"}
        return self._outcome

    def _take(self, report: dict[str, Any]) -> None:
        if not self._directory.read(f"nodes/{self._name}").items() >= report["identity"].items():
            self._directory.write(f"nodes/{self._name}", report["identity"], durable=False)
        for name, text in report["logs"].items():
            with open(self._directory.log(name), "ab") as log:
                log.write(text)
        self._outcome = report["outcome"]

    def terminate(self) -> None:
        self._actor.stop.remote()

    def kill(self) -> None:
        self._ray.kill(self._actor)


class _RemoteActor:
    """An actor node on a host that may see none of the driver's files."""

    def __init__(self, name: str, sources: dict[str, bytes]) -> None:
        host.confine(name)
        self._name, self._stop, self._sources = name, Stop(), sources
        self._folder = tempfile.TemporaryDirectory(prefix="acmekit-ray-")
        self._directory = RunDirectory(self._folder.name)
        self._logs = {log: self._directory.log(log).open("a+b") for log in (name, "run")}
        self._outcome: dict[str, Any] | None = None
        host.send_output_to(self._directory.log(name))
        load_reverb()

    def work(self, packed: bytes, addresses: list[str]) -> None:
        def act() -> None:
            self._install_sources()
            job, index = shipping.unpack(packed), int(self._name.removeprefix("actor_"))
            finder = Finder(job.options.connect_seconds or 30, tuple(addresses))
            while_linked(finder, self._stop, lambda link: actor.act(job, link, index))

        with logging_to_run(self._directory):
            self._outcome = host.outcome_of(act, self._stop)

    def _install_sources(self) -> None:
        root = self._directory.path / "modules"
        for name, source in self._sources.items():
            (root / name).parent.mkdir(parents=True, exist_ok=True)
            (root / name).write_bytes(source)
        sys.path.append(str(root))
        importlib.invalidate_caches()
        for name in self._sources:
            if name.startswith(references.FILE_MODULE):  # `file.py:name` then finds it loaded, and needs no file.
                importlib.import_module(Path(name).stem)

    def report(self) -> dict[str, Any]:
        outcome = self._outcome  # Before the logs, so that the last lines come with it.
        logs = {name: text for name, log in self._logs.items() if (text := log.read())}
        if outcome is not None:
            self._folder.cleanup()
        return {"identity": host.identity(), "logs": logs, "outcome": outcome}

    def stop(self) -> None:
        self._stop.request()
