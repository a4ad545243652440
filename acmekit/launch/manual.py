"""The manual launcher: one node in this process, for a scheduler such as Slurm or Kubernetes that starts the others.

`launch`, `serve` and `act` are the work of `acmekit learn`, `acmekit serve` and `acmekit act`.
"""

import contextlib
import dataclasses
import logging
import os
import time
from collections.abc import Callable
from pathlib import Path

from acmekit.config import recording
from acmekit.errors import RunError, UsageError
from acmekit.launch import control, joining
from acmekit.launch.control.addresses import AddressResolver
from acmekit.launch.control.connection import Connection, while_connected
from acmekit.launch.nodes import actor, learner, replay
from acmekit.replay.engine import EngineName
from acmekit.replay.reverb.checkpoints import newest_checkpoint
from acmekit.replay.served import access
from acmekit.runs import RunDirectory, channels
from acmekit.runs.nodes import NodeFiles
from acmekit.runs.options import CONNECT_SECONDS, LISTEN_ALL_HELP
from acmekit.runs.record import RunRecord
from acmekit.runs.status import Progress
from acmekit.runs.summary import RunResult, is_finished, read_summary
from acmekit.settings import setting
from acmekit.system.logs import logging_to
from acmekit.system.output import native_output_to
from acmekit.system.stopping import Stop, Stopped
from acmekit.system.timers import Interval, Patience
from acmekit.training.context import RunContext
from acmekit.training.replay_tables import save_snapshot

_log = logging.getLogger(__name__)

_REPORT_SECONDS = 30.0
# Actors that cannot see the run directory learn of the end only from the control plane.
_LINGER_SECONDS = 2.0


def launch(context: RunContext, stop: Stop) -> None:
    """Runs the learner."""
    with native_output_to(context.directory.log("learner")):
        resolver = AddressResolver.of(context.options, context.directory)
        while_connected(resolver, stop, lambda connection: learner.learn(context, connection, stop))


@dataclasses.dataclass(frozen=True)
class ServeOptions:
    """The flags of `acmekit serve`."""

    port: int | None = setting(None, "The port to listen on. With none, a free one.", minimum=1, maximum=65_535)
    fallback: str | None = setting(None, "A run or a snapshot to start from, while this run has no snapshot.")
    listen_all: bool = setting(False, LISTEN_ALL_HELP)
    replay: EngineName | None = setting(None, "The replay engine. With none, that of the run.")
    connect_seconds: float = setting(CONNECT_SECONDS, "How long to wait for the learner to start.", above=0)


def serve(directory: RunDirectory, options: ServeOptions, stop: Stop) -> None:
    """Serves the run's tables until it finishes or fails. It outlasts a learner that is stopped and requeued."""
    if is_finished(directory):
        _log.info(f"the run in {directory} is already finished; to extend it, start `acmekit learn` first")
        return
    fallback = Path(options.fallback).expanduser() if options.fallback else None
    # What is wrong whatever the run's engine turns out to be is refused before the wait for the learner.
    if fallback and not _memory_snapshot_in(fallback):
        newest_checkpoint(fallback)
    with directory.lock("nodes/.serve.lock"):
        awaited = f"`acmekit learn` to write its settings into {directory}"
        _wait_until(directory.holds_run, awaited, stop, options.connect_seconds)
        earlier_summary = read_summary(directory)
        context = _recorded_context(directory, options.listen_all, options.replay)
        fallback = fallback and _snapshot_in(fallback, context.options.replay)
        is_token_ours = context.options.replay == "memory" and not access.given_token()
        with (
            stop.protected(),
            NodeFiles(directory).sharing_token(access.token() if is_token_ours else None),
            replay.serving(context, options.port, fallback) as (port, client),
        ):
            _log.info(f"serving replay on port {port}")
            _wait_for_the_end(directory, earlier_summary, stop)
            time.sleep(_LINGER_SECONDS)
            if stop:  # Last of all, since the actors write for as long as they can.
                names = [name for name in client.tables() if not name.startswith(channels.PREFIX)]
                steps = (Progress.read(directory) or Progress()).actor_steps
                save_snapshot(context, client, names, steps, is_last=True)
        stop.check()


def _memory_snapshot_in(path: Path) -> Path | None:
    """The memory engine's snapshot that is at this path, or in the run directory there."""
    return next((each for each in (path, RunDirectory(path).memory_snapshot) if each.is_file()), None)


def _snapshot_in(path: Path, engine: str) -> Path:
    if engine == "reverb":
        return newest_checkpoint(path)
    if snapshot := _memory_snapshot_in(path):
        return snapshot
    raise UsageError(f"{path} has no snapshot of the memory engine.\nGive a run that used it with --save-replay.")


def _recorded_context(directory: RunDirectory, listen_all: bool, engine: EngineName | None) -> RunContext:
    """The context that `learn` has recorded or, if this is an earlier launch's, the one that it is about to."""
    record = RunRecord.read(directory)
    saved = record.options
    saved_engine: EngineName = "memory" if saved.leaves_reverb({}) else saved.replay
    options = dataclasses.replace(saved, replay=engine or saved_engine, listen_all=listen_all or saved.listen_all)
    options.check()
    experiment = recording.rebuild(directory, needs_environment=False)
    return RunContext(experiment, options, recording.spaces_of(record), directory)


def _wait_for_the_end(directory: RunDirectory, earlier_summary: RunResult | None, stop: Stop) -> None:
    while not stop:
        summary = read_summary(directory)
        if summary and summary.status == "finished":
            return
        if summary and summary.status == "failed" and summary != earlier_summary:
            raise RunError(f"the learner has failed: {summary.error}")
        if not (directory.holds_run() or NodeFiles(directory).addresses()):
            raise RunError(f"the learner was refused, and has removed {directory}.\nCorrect it, and start both again.")
        time.sleep(0.2)


def act(request: joining.ActorRequest, stop: Stop) -> None:
    """Runs one actor, which takes from the learner whatever the request leaves open."""
    resolver = AddressResolver.of(request.options, request.run)
    connect_seconds = request.options.connect_seconds or CONNECT_SECONDS

    def work(connection: Connection) -> None:
        plane = connection.control_plane()

        def has_status() -> bool:
            connection.check()
            statuses = plane.traffic().get(control.STATUS.name)
            if statuses is None:
                raise UsageError(f"the server at {connection.address} is not a run's.\nStart it with `acmekit serve`.")
            return statuses.held > 0

        _wait_until(has_status, f"the learner to join replay at {connection.address}", stop, connect_seconds)
        status = plane.receive(control.STATUS)
        if not status.stopped_early:
            context = joining.join(request, status.record, status.actor_steps)
            _log.info(f"actor {request.index} is acting, with replay at {connection.address}")
            actor.act(context, connection, request.index)

    if not resolver.run_is_finished():
        run = request.started_run
        with native_output_to(run.log(f"actor_{request.index}") if run else os.devnull):
            while_connected(resolver, stop, work)
    _log.info("the run has all its steps")


def run_in_terminal(work: Callable[[Stop], None]) -> int:
    """Does a node's work, with its notices on standard error, and returns the exit status."""
    stop = Stop()
    with contextlib.suppress(Stopped), stop.on_signals(), logging_to(logging.StreamHandler()):
        work(stop)
    return 128 + stop.signal_number if stop.signal_number else 0


def _wait_until(condition: Callable[[], bool], what: str, stop: Stop, seconds: float) -> None:
    patience = Patience(seconds)
    report = Interval(_REPORT_SECONDS, starts_due=True)
    while not condition():
        if patience.is_over():
            raise RunError(f"waited {seconds:g} s for {what}.\nStart `acmekit learn`, or raise --connect-seconds.")
        if report.is_due():
            _log.info(f"waiting for {what}")
        stop.sleep(0.1)
