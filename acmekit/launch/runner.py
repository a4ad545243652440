"""`run`: checks an experiment, hands it to a launcher, and writes the summary however it ends."""

import contextlib
import dataclasses
import importlib
import itertools
import logging
import os
import platform
import re
import time
import traceback
from collections.abc import Callable
from pathlib import Path
from typing import Any

from acmekit import settings, specs
from acmekit.builders import registry
from acmekit.envs import Spaces
from acmekit.errors import AcmekitError, Interrupted, RunError, UsageError, one_line
from acmekit.launch import record
from acmekit.launch.agent import PROBE, seeds
from acmekit.launch.experiment import Experiment, Job, RunOptions, RunResult, make_environments
from acmekit.launch.monitor import monitor
from acmekit.launch.nodes.host import identity
from acmekit.launch.stopping import Stop, Stopped
from acmekit.replay.backend import has_reverb, why_no_reverb
from acmekit.runs import RunDirectory

_log = logging.getLogger(__name__)

Launcher = Callable[[Job, Stop], None]


def run(
    experiment: Experiment, out: str | os.PathLike[str] | None = None, *, resume: bool = False, **options: Any
) -> RunResult:
    """Trains, and returns the fields of summary.json. `options` are the fields of `RunOptions`.

    Raises `UsageError` for input that it refuses, and `Interrupted` once it has saved after SIGINT or SIGTERM.
    """
    job = prepare(experiment, out, resume, options)
    module = importlib.import_module(f"acmekit.launch.{job.options.launcher}")
    return execute(job, resume, module.launch)


def prepare(experiment: Experiment, out: Any, resume: bool, options: dict[str, Any]) -> Job:
    """Makes the checks that need no replay server. It writes nothing."""
    parsed = RunOptions(**settings.parse_all(options, settings.describe(RunOptions), "the run's options"))
    if resume and out is None:
        raise UsageError("there is no directory to resume.\nGive --out with --resume.")
    directory = RunDirectory(_new_path(experiment) if out is None else out)
    _require_free(directory, resume)
    if parsed.init_from:
        parsed = dataclasses.replace(parsed, init_from=str(RunDirectory(parsed.init_from)))
        if not directory.checkpoints.folder.exists():
            RunDirectory(parsed.init_from or "").required_checkpoint()
    return Job(experiment, parsed, probe_spaces(experiment), directory)


def probe_spaces(experiment: Experiment) -> Spaces:
    """Builds one environment to learn its spaces, and refuses it unless the builder can learn it."""
    with contextlib.closing(make_environments(experiment, seeds(experiment.seed, PROBE))) as probe:
        registry.check_fit(experiment.builder, probe.spaces.environment_spec())
    if experiment.eval_environment_factory:
        with contextlib.closing(make_environments(experiment, seeds(experiment.seed, PROBE, 2)[1:], True)) as other:
            specs.require_same(
                other.spaces.environment_spec(), probe.spaces.environment_spec(), "the evaluation environment"
            )
    return probe.spaces


def _require_free(directory: RunDirectory, resume: bool) -> None:
    if not directory.holds_run() and (taken := directory.entries_in_the_way()):
        raise UsageError(
            f"{directory} has no config.json, but has {', '.join(taken)}, which a run would overwrite.\n"
            "Use another --out."
        )
    if directory.holds_run() and not resume:
        raise UsageError(
            f"{directory} already holds a run.\n"
            "Add --resume (resume=True in Python) to continue it, or use another --out."
        )


def _new_path(experiment: Experiment) -> Path:
    agent = type(experiment.builder).__name__.removesuffix("Builder").lower()
    task = re.split(r"[:/]", getattr(experiment.environment_factory, "name", "run"))[-1]
    name = f"{agent}-{task}-seed{experiment.seed}-{time.strftime('%Y%m%d-%H%M%S')}"
    candidates = (Path("runs", name + (f"-{os.getpid()}-{number}" if number else "")) for number in itertools.count())
    return next(path for path in candidates if not path.exists())


def execute(job: Job, resume: bool, launcher: Launcher, stop: Stop | None = None) -> RunResult:
    directory, stop = job.directory, Stop() if stop is None else stop
    with directory.lock(), directory.undone_if_refused():
        _require_free(directory, resume)  # Again, now that nobody else can start one.
        directory.wait_for_learner()
        saved = directory.config() if directory.holds_run() else None
        with stop.on_signals(), monitor(directory, job.experiment.max_num_actor_steps, job.options.progress):
            config = record.describe(job)
            if saved:
                record.check_resumable(saved, config, job)
            summary = directory.read("summary")
            if summary.get("status") == "finished" and summary["actor_steps"] >= job.experiment.max_num_actor_steps:
                _log.info(f"this run is already finished, at step {summary['actor_steps']:,}; raise --steps to go on")
                return RunResult.of(summary | {"out": str(directory)})
            if summary.get("stopped_early") and _asks_the_same(saved or {}, config):
                _log.info("this run has already finished early; to go on, raise --stop-at-return or set it to none")
                return RunResult.of(summary | {"out": str(directory)})
            result = _attempt(job, config, launcher, stop)
    if result.status == "stopped" and stop.signal_number:
        raise Interrupted(stop.signal_number, result)
    return result


def _asks_the_same(saved: dict[str, Any], new: dict[str, Any]) -> bool:
    return saved["steps"] == new["steps"] and saved["options"].get("stop_at_return") == new["options"]["stop_at_return"]


def _attempt(job: Job, config: dict[str, Any], launcher: Launcher, stop: Stop) -> RunResult:
    directory, options = job.directory, job.options
    before = {name: directory.read(name) for name in ("config", "summary", "status")}
    try:
        for name in ("summary", "status", "nodes/saving"):
            directory.remove(name)
        directory.write("config", config)
        directory.write("nodes/owner", identity() | {"host": platform.node()}, durable=False)
        _log.info(
            f"training {config['builder']['name']} for {config['steps']:,} steps (seed {config['seed']}, "
            f"launcher {options.launcher}, replay {options.replay}) in {directory}"
        )
        if not has_reverb():
            _log.info(f"replay is in memory because {why_no_reverb()}")
        with contextlib.suppress(Stopped):
            launcher(job, stop)
    except BaseException as error:
        stop.is_protected = True
        has_moved = directory.read("status").get("learner_steps", 0) > before["status"].get("learner_steps", 0)
        is_undoable = before["config"] or not directory.checkpoints.folder.exists()
        if isinstance(error, UsageError) and is_undoable and not has_moved:
            for name, content in before.items():  # A refused resume leaves the run as it was.
                directory.write(name, content) if content else directory.remove(name)
            raise
        with contextlib.suppress(OSError):
            directory.log("traceback").write_text("".join(traceback.format_exception(error)), errors="replace")
            _summarise(job, before["status"], str(error) if isinstance(error, AcmekitError) else one_line(error))
        if isinstance(error, OSError) and error.errno and str(directory) in str(error.filename or directory):
            raise RunError(
                f"cannot write to {directory}: {error.strerror}.\nMake room, then resume the run."
            ) from error
        raise
    stop.is_protected = True
    return _summarise(job, before["status"])


def _summarise(job: Job, earlier_status: dict[str, Any], error: str | None = None) -> RunResult:
    status = job.directory.read("status")
    outcome = "failed" if error else "finished" if status.get("finished") else "stopped"
    names = {"launcher": job.options.launcher, "replay": job.options.replay}
    result = RunResult.of(
        (status or earlier_status) | names | {"status": outcome, "error": error, "out": str(job.directory)}
    )
    job.directory.write("summary", dict(result))
    job.directory.remove("nodes/owner")
    return result
