"""One node in this process, for a scheduler such as Slurm or Kubernetes that starts the others."""

import dataclasses
import logging
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from acmekit import settings
from acmekit.errors import RunError, UsageError
from acmekit.launch import channels, record
from acmekit.launch.experiment import Job, RunOptions
from acmekit.launch.nodes import actor, learner, replay
from acmekit.launch.nodes.link import Finder, Link, while_linked
from acmekit.launch.stopping import Stop
from acmekit.replay.backend import load_reverb, native_output_to
from acmekit.replay.recipes import newest_checkpoint
from acmekit.runs import RunDirectory

_log = logging.getLogger(__name__)

_REPORT_SECONDS = 30.0
# Actors that cannot see the run directory learn of the end only from the tables.
_LINGER_SECONDS = 2.0


def launch(job: Job, stop: Stop) -> None:
    """The learner."""
    with native_output_to(job.directory.log("learner")):
        with stop.protected():
            load_reverb()
        while_linked(Finder.of(job.options, job.directory), stop, lambda link: learner.learn(job, link, stop))


def serve(directory: RunDirectory, stop: Stop, port: int | None, fallback: Path | None, listen_all: bool) -> None:
    """Serves the run's tables until it finishes or fails. It outlasts a learner that is stopped and requeued."""
    if directory.read("summary").get("status") == "finished":
        _log.info(f"the run in {directory} is already finished; to extend it, start `acmekit learn` first")
        return
    fallback = fallback and newest_checkpoint(fallback)
    with directory.lock("nodes/.serve.lock"):
        _wait_until(directory.holds_run, f"`acmekit learn` to write its settings into {directory}", stop)
        config, earlier = directory.config(), directory.read("summary")
        options = RunOptions(**settings.parse_all(config["options"], settings.describe(RunOptions), "config.json"))
        options = dataclasses.replace(options, listen_all=listen_all or options.listen_all)
        job = Job(record.rebuild(directory, needs_environment=False), options, record.spaces_of(config), directory)
        with native_output_to(directory.log("replay")), stop.protected(), replay.serving(job, port, fallback) as server:
            _log.info(f"serving replay on port {server.port}")
            while not stop and (summary := directory.read("summary")).get("status") != "finished":
                if summary.get("status") == "failed" and summary != earlier:
                    raise RunError(f"the learner has failed: {summary['error']}")
                time.sleep(0.2)
            if stop and options.save_replay:
                server.client().snapshot()
            time.sleep(_LINGER_SECONDS)
        stop.check()


def _wait_until(condition: Callable[[], bool], what: str, stop: Stop) -> None:
    due = time.monotonic()
    while not condition():
        if time.monotonic() >= due:
            due += _REPORT_SECONDS
            _log.info(f"waiting for {what}")
        stop.sleep(0.1)


def act(finder: Finder, stop: Stop, index: int, make_job: Callable[[dict[str, Any]], Job]) -> None:
    """One actor. `make_job` is given the learner's `record.shared_settings`."""

    def work(link: Link) -> None:
        client = link.client()

        def has_status() -> bool:
            link.check()
            if channels.STATUS not in (tables := client.tables()):
                raise UsageError(f"the Reverb server at {link.address} is not a run's.\nStart it with `acmekit serve`.")
            return tables[channels.STATUS].size > 0

        _wait_until(has_status, f"the learner to join replay at {link.address}", stop)
        ((_, status),) = channels.receive(client, channels.STATUS)
        if not status["settings"]["steps"]:  # The run has finished early.
            return
        job = make_job(status["settings"])
        _log.info(f"actor {index} is acting, with replay at {link.address}")
        actor.act(job, link, index)

    if not finder.is_finished():
        with stop.protected():
            load_reverb()
        while_linked(finder, stop, work)
    _log.info("the run has all its steps")
