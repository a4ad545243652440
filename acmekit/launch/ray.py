"""The Ray launcher. Actors are Ray actors on any host; the other nodes are processes on the driver's."""

import contextlib
import importlib
import importlib.util
import logging
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

from acmekit import references
from acmekit.errors import UsageError, missing_extra
from acmekit.launch import pickling, placement, processes, ray_cluster
from acmekit.launch.control.addresses import AddressResolver
from acmekit.launch.control.connection import while_connected
from acmekit.launch.nodes import actor
from acmekit.launch.nodes.process import outcome_of
from acmekit.launch.supervisor import NodeHandle, Supervisor
from acmekit.replay.reverb.loading import load_reverb
from acmekit.runs import RunDirectory
from acmekit.runs.nodes import NodeFiles, NodeRecord, Outcome
from acmekit.runs.options import RunOptions
from acmekit.system.logs import logging_to_file
from acmekit.system.output import native_output_to, send_all_output_to
from acmekit.system.processes import ProcessIdentity
from acmekit.system.stopping import Stop
from acmekit.training.context import RunContext

_log = logging.getLogger(__name__)

_MAX_ERROR_WORDS = 400
_EXPOSURE = {"reverb": "Reverb has no authentication.", "memory": "Its traffic is not encrypted."}


def launch(context: RunContext, stop: Stop) -> None:
    """Starts the run's nodes, and supervises them until the run ends."""
    if importlib.util.find_spec("ray") is None:
        raise missing_extra("the Ray launcher", "ray")
    supervisor = Supervisor(context)
    sources = pickling.user_sources()

    def start(name: str) -> NodeHandle:
        if name.startswith("actor"):
            return _RayHandle(context, name, supervisor.packed, sources)
        return processes.spawn(supervisor, name)

    with (
        stop.protected(),
        native_output_to(context.directory.log("ray")),
        ray_cluster.connected(context.options, stop) as agents,
        stop.on_signals(),
    ):
        _check_cluster(context.options)
        supervisor.claim(helpers=agents)
        supervisor.run(stop, start)


def _check_cluster(options: RunOptions) -> None:
    import ray

    hosts = {node["NodeManagerAddress"] for node in ray.nodes() if node["Alive"]}
    others = sorted(hosts - {ray.util.get_node_ip_address()})
    if others and not options.listen_all:
        raise UsageError(
            f"the Ray cluster has other hosts ({', '.join(others[:3])}), and replay is closed to them.\n"
            f"On a network that you trust, add --listen-all. {_EXPOSURE[options.replay]}"
        )
    cpus = ray.cluster_resources().get("CPU", 0)
    if cpus < options.num_actors:
        _log.warning(f"the Ray cluster has {cpus:g} CPUs, so not all {options.num_actors} actors can start yet")


class _News(NamedTuple):
    """What a remote actor tells the driver, which writes it into the run directory."""

    process: ProcessIdentity
    logs: dict[str, bytes]
    """What each log has gained."""
    outcome: Outcome | None


class _RayHandle:
    """The supervisor's hold on one Ray actor."""

    def __init__(self, context: RunContext, name: str, packed: bytes, sources: dict[str, bytes]) -> None:
        import ray

        self._directory = context.directory
        self._files = NodeFiles(context.directory)
        self._name = name
        self._packed = packed
        # Three calls run at once: the work, a question for news, and a request to stop.
        remote_class = ray.remote(num_cpus=1, max_concurrency=3, scheduling_strategy="SPREAD")(_RemoteActor)
        self._actor = remote_class.remote(name, sources, context.options.replay)
        self._work: object = None
        self._news = self._actor.news.remote()
        self._record: NodeRecord | None = None
        self._outcome: Outcome | None = None

    def outcome(self) -> Outcome | None:
        """How it ended, or None while it runs. This also sets it to work, once replay has an address."""
        import ray

        if self._work is None and (addresses := self._files.addresses()):
            self._work = self._actor.work.remote(self._packed, addresses)
        if self._outcome is None and ray.wait([self._news], timeout=0)[0]:
            try:
                self._take(ray.get(self._news))
                self._news = self._actor.news.remote()
            except ray.exceptions.RayError as error:
                self._outcome = Outcome("death", " ".join(str(error).split()[:_MAX_ERROR_WORDS]))
        return self._outcome

    def _take(self, news: _News) -> None:
        if self._record is None:
            self._record = NodeRecord(news.process)
            self._files.write(self._name, self._record)
        for name, text in news.logs.items():
            with open(self._directory.log(name), "ab") as log:
                log.write(text)
        self._outcome = news.outcome

    def terminate(self) -> None:
        self._actor.stop.remote()

    def kill(self) -> None:
        import ray

        ray.kill(self._actor)


class _RemoteActor:
    """An actor node on a host that may see none of the driver's files. `sources` are the user's modules."""

    def __init__(self, name: str, sources: dict[str, bytes], engine: str) -> None:
        placement.prepare_process(name)
        self._name = name
        self._sources = sources
        self._stop = Stop()
        self._folder = tempfile.TemporaryDirectory(prefix="acmekit-ray-")
        self._directory = RunDirectory(self._folder.name)
        self._logs = {log: self._directory.log(log).open("a+b") for log in (name, "run")}
        self._outcome: Outcome | None = None
        send_all_output_to(self._directory.log(name))
        if engine == "reverb":
            load_reverb()

    def work(self, packed: bytes, addresses: list[str]) -> None:
        def act() -> None:
            self._install_sources()
            context = pickling.unpack(packed)
            index = placement.actor_index(self._name)
            resolver = AddressResolver.under_supervisor(context.options, addresses)
            while_connected(resolver, self._stop, lambda connection: actor.act(context, connection, index))

        with logging_to_file(self._directory.log("run")):
            self._outcome = outcome_of(act, self._stop)

    def _install_sources(self) -> None:
        root = self._directory.path / "modules"
        for name, source in self._sources.items():
            (root / name).parent.mkdir(parents=True, exist_ok=True)
            (root / name).write_bytes(source)
        sys.path.append(str(root))
        importlib.invalidate_caches()
        for name in self._sources:
            if name.startswith(references.FILE_MODULE):  # `file.py:name` then finds it loaded, and needs no file.
                with contextlib.suppress(Exception):  # It may be an earlier run's. If this one uses it, that fails.
                    importlib.import_module(Path(name).stem)

    def news(self) -> _News:
        """What has happened since the last call."""
        outcome = self._outcome  # Before the logs, so that the last lines come with it.
        logs = {name: text for name, log in self._logs.items() if (text := log.read())}
        if outcome is not None:
            self._folder.cleanup()
        return _News(ProcessIdentity.of(), logs, outcome)

    def stop(self) -> None:
        self._stop.request()
