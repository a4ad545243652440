"""`acmekit.run`: it resolves the settings, opens the run's directory, and has a launcher build and train the agent."""

import contextlib
import dataclasses
import errno
import importlib
import logging
import os
import re
import time
import traceback
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

from acmekit import acme_compat, privacy, replay
from acmekit.builders import registry
from acmekit.config import code_records, recording, resuming
from acmekit.config.experiment import Experiment, as_callbacks
from acmekit.errors import AcmekitError, Interrupted, RunError, UsageError, one_line, user_place
from acmekit.launch.progress_bar import showing_progress
from acmekit.replay.memory.client import TableNeedsReverb, require_memory_can_run
from acmekit.runs import RunDirectory, rollback
from acmekit.runs.code import scripts, sources
from acmekit.runs.nodes import NodeFiles
from acmekit.runs.options import RunOptions
from acmekit.runs.record import RunRecord
from acmekit.runs.status import SAVING, Progress
from acmekit.runs.summary import RunResult, read_summary, stop_message, unsaved_work, write_summary
from acmekit.settings import spelled
from acmekit.system.devices import dispatch_synchronously, share_the_gpu
from acmekit.system.logs import logging_to, notices_of_one_run
from acmekit.system.stopping import Stop, Stopped
from acmekit.training import snapshot_notes
from acmekit.training.bound_builder import BoundBuilder
from acmekit.training.callbacks import Callback
from acmekit.training.context import RunContext, make_context

_log = logging.getLogger(__name__)

Launcher = Callable[[RunContext, Stop], None]
"""Trains, and returns or raises `Stopped` when the run has ended."""

# The module with each launcher's `launch`. Only the chosen one is imported.
_LAUNCHERS = {
    "single": "acmekit.training.host_loop",
    "processes": "acmekit.launch.processes",
    "launchpad": "acmekit.launch.launchpad",
    "ray": "acmekit.launch.ray",
    "manual": "acmekit.launch.manual",
}


def run(
    experiment: Experiment,
    out: str | os.PathLike[str] | None = None,
    *,
    resume: bool = False,
    overwrite: bool = False,
    callbacks: Callback | Sequence[Callback] = (),
    **options: object,
) -> RunResult:
    """Trains an experiment.

    Args:
        experiment: What to train.
        out: The run directory; by default, a new one under `runs/`.
        resume: Continues the run in `out`, or starts it if there is none. Options that are not given stay as saved.
        overwrite: Replaces any run in `out`. `acmekit restore` brings it back until this one finishes.
        callbacks: Called after the experiment's own. Each is given a `RunState`; returning True finishes the run.
        **options: The fields of `RunOptions`.

    Returns:
        How it ended, with its metrics.

    Raises:
        UsageError: For input that it refuses.
        Interrupted: Once it has stopped on SIGINT, SIGTERM or SIGHUP.
    """
    if callbacks:
        experiment = dataclasses.replace(experiment, callbacks=(*experiment.callbacks, *as_callbacks(callbacks)))
    try:
        return run_without_metrics(experiment, out, resume, overwrite, options).read_files()
    except Interrupted as interrupted:
        interrupted.result.read_files()
        raise


def run_without_metrics(
    experiment: Experiment,
    out: str | os.PathLike[str] | None,
    resume: bool,
    overwrite: bool,
    options: Mapping[str, object],
) -> RunResult:
    """`run`, for a caller that need not have the metrics files read into memory."""
    share_the_gpu()
    dispatch_synchronously()
    with notices_of_one_run():
        context = prepare(experiment, out, resume, options, overwrite)
        with contextlib.closing(context.prebuilt):
            code_records.warn_of_what_cannot_be_loaded(experiment)
            launcher = importlib.import_module(_LAUNCHERS[context.options.launcher]).launch
            try:
                _check_tables_for_serve(context)
                return execute(context, _describe(context), resume, launcher, overwrite=overwrite)
            except TableNeedsReverb as refusal:
                context = _moved_to_reverb(context, refusal)
            return execute(context, _describe(context), resume, launcher, overwrite=overwrite)


def prepare(
    experiment: Experiment,
    out: str | os.PathLike[str] | None,
    resume: bool,
    options: Mapping[str, object],
    overwrite: bool = False,
) -> RunContext:
    """Resolves the arguments of `run`, and builds the first environments. It needs no replay, and writes nothing."""
    scripts.refuse_while_loading()
    if not isinstance(experiment, Experiment):
        raise UsageError(
            f"run takes an Experiment, but it was given {experiment!r:.80}.\n"
            'Make one with acmekit.Experiment.from_preset("dqn", "CartPole-v1").'
        )
    if resume and out is None:
        raise UsageError("there is no directory to resume.\nGive --out with --resume.")
    directory = RunDirectory(_new_path(experiment) if out is None else out)
    directory.require_free(may_hold_run=resume or overwrite)
    saved = RunRecord.read(directory) if directory.holds_run() else None  # This refuses another program's config.json.
    if overwrite:
        saved = None

    experiment, resolved = experiment.resolve(directory if saved else None, options)
    if overwrite:
        _require_replaceable(directory, resume, resolved)
    _require_fitting_options(experiment, resolved)
    return make_context(experiment, resolved, directory, recording.spaces_of(saved) if saved else None)


def execute(
    context: RunContext,
    record: RunRecord,
    resume: bool,
    launcher: Launcher,
    stop: Stop | None = None,
    overwrite: bool = False,
) -> RunResult:
    """Locks the directory, trains unless its run is already done, and writes the summary however that ends."""
    directory, options = context.directory, context.options
    stop = Stop() if stop is None else stop
    with (
        rollback.claim(directory, resume=resume, overwrite=overwrite) as claim,
        stop.on_signals(),
        showing_progress(directory, record.steps, options.progress, record.offline),
    ):
        if directory.holds_run():
            saved = RunRecord.read(directory)
            resuming.require_same_task(saved, record, directory)
            summary = read_summary(directory)
            if summary and not resuming.has_work_left(saved, record, summary):
                resuming.require_same_result(saved, record, directory)
                _keep_finished_run(directory, record, summary)
                return summary
            record = resuming.with_changes(saved, record, directory)
            _require_checkpoints(directory, summary)
            snapshot_notes.write_missing(directory)

        try:
            _begin(directory, record)
            with contextlib.suppress(Stopped):
                launcher(context, stop)
        except BaseException as error:
            stop.is_protected = True
            if not (isinstance(error, UsageError) and claim.will_undo(error)):
                _record_failure(context, claim.earlier_status, error)
            raise
        stop.is_protected = True
        result = _end(context, claim.earlier_status)
        if result.status == "finished":
            rollback.discard_previous_runs(directory)
        elif loss := unsaved_work(directory, result, record.offline):
            _log.warning(loss)

    if result.status == "stopped" and stop.signal_number:
        raise Interrupted(stop.signal_number, result, stop_message(directory, in_python=True))
    return result


# Before the run


def _describe(context: RunContext) -> RunRecord:
    return recording.describe(context.experiment, context.options, context.spaces, context.directory)


def _new_path(experiment: Experiment) -> Path:
    agent = re.sub(r"\W+", "-", registry.label(experiment.builder)).strip("-").lower()
    task = re.split(r"[:/]", getattr(experiment.environment_factory, "name", "run"))[-1]
    name = f"{agent}-{task}-seed{experiment.seed}-{time.strftime('%Y%m%d-%H%M%S')}"
    path = Path("runs", name)
    number = 0
    while path.exists():
        number += 1
        path = Path("runs", f"{name}-{os.getpid()}-{number}")
    return path


def _require_replaceable(directory: RunDirectory, resume: bool, options: RunOptions) -> None:
    overwrite = spelled("overwrite")
    if resume:
        raise UsageError(f"{spelled('resume')} continues a run, and {overwrite} replaces it.\nGive only one.")
    if options.launcher == "manual":
        raise UsageError(f"{overwrite} would take the files from under `acmekit serve`.\nUse another --out.")
    if options.init_from and Path(options.init_from).resolve() == directory.path.resolve():
        raise UsageError(f"{overwrite} would delete the run that this one starts from.\nUse another --out.")


def _require_fitting_options(experiment: Experiment, options: RunOptions) -> None:
    """Refuses options that this experiment would ignore."""
    builder = experiment.builder
    if experiment.is_offline and options.launcher != "single":
        raise UsageError(
            f"{type(builder).__name__} is offline, so it has no actors to put in other processes.\n"
            "Train it with the single launcher, which is the default."
        )
    if options.share_environment and experiment.eval_environment_factory:
        raise UsageError(
            "share_environment evaluates on the training environment, but there is an eval_environment_factory.\n"
            "Leave one of them out."
        )
    if acme_compat.traits_of(builder).on_policy:
        has_period = acme_compat.variable_update_period_of(acme_compat.config_of(builder)) != 1
        if options.lockstep or has_period:
            raise UsageError(
                f"{type(builder).__name__} is on-policy, so its actors take new weights for every rollout.\n"
                f"Leave out {spelled('lockstep' if options.lockstep else 'variable_update_period')}."
            )
    if experiment.callbacks and options.launcher not in ("single", "manual"):
        _log.warning(
            "callbacks run in the learner's process, on copies of all that they use, so this process will not see "
            "what they change. Keep figures with state.log(...), or use the single launcher."
        )


def _may_move_to_reverb(context: RunContext) -> bool:
    return context.options.replay == "memory" and "replay" not in context.experiment.options and replay.has_reverb()


def _check_tables_for_serve(context: RunContext) -> None:
    """Raises `TableNeedsReverb` before a manual run records its engine, as `acmekit serve` starts on that at once.

    Other runs find out when they open replay. Declaring tables imports TensorFlow, which a launcher would wait for.
    """
    if context.options.launcher == "manual" and _may_move_to_reverb(context):
        with logging_to(logging.NullHandler()):
            tables = BoundBuilder(context.experiment, context.spaces).make_tables()
        require_memory_can_run([replay.describe(table) for table in tables])


def _moved_to_reverb(context: RunContext, refusal: TableNeedsReverb) -> RunContext:
    """The run on Reverb, after the memory engine has refused a table. If the user chose it, the refusal stands."""
    if not _may_move_to_reverb(context):
        raise refusal
    with logging_to(logging.StreamHandler()):
        _log.info(f"{str(refusal).splitlines()[0]} Starting on Reverb.")
    return dataclasses.replace(context, options=dataclasses.replace(context.options, replay="reverb"))


def _require_checkpoints(directory: RunDirectory, summary: RunResult | None) -> None:
    """Refuses a run that has lost its checkpoints, as starting it again would erase its metrics."""
    if directory.checkpoints.count() or not any(directory.path.glob("metrics/*.csv")):
        return
    progress = Progress.read(directory) or Progress()
    # The mark is a hidden file, which a copy of the run may have lost. Its ending tells too.
    ended_with_save = summary and summary.status != "failed" and (progress.finished or SAVING in progress.seconds_spent)
    if directory.checkpoint_mark.exists() or ended_with_save:
        raise UsageError(
            f"the checkpoints of {directory} are gone, so it would start again at step 0 and erase its metrics.\n"
            "Restore checkpoints/, or use another --out. To start again here, delete metrics/ too."
        )


def _keep_finished_run(directory: RunDirectory, record: RunRecord, summary: RunResult) -> None:
    """Gives a run that has no work left its new name, if any, and says how to go on with it."""
    content = directory.config()
    if content["options"].get("name") != record.options.name:
        content["options"]["name"] = record.options.name
        directory.write("config", content)
    position, unit = summary.counts().position(record.offline), "update" if record.offline else "step"
    if position >= record.steps:
        _log.info(f"this run is already finished, at {unit} {position:,}; raise --{unit}s to go on")
    else:
        _log.info(f"this run has already finished early; to go on, raise --{unit}s or --stop-at-return")


# The files that begin and end a launch


def _begin(directory: RunDirectory, record: RunRecord) -> None:
    for code in record.code().values():
        if code.source:
            sources.keep_copy(code.source, directory)
    directory.remove("summary")
    directory.remove("status")
    directory.write("config", record.to_json())
    NodeFiles(directory).take_ownership()
    agent = f"{record.builder.label} ({record.builder.reference or record.builder.name})"
    _log.info(
        f"training {agent} for {record.steps:,} {'updates' if record.offline else 'steps'} (seed {record.seed}, "
        f"preset {record.preset or 'none'}, launcher {record.options.launcher}, replay {record.options.replay}) "
        f"in {directory}"
    )
    if advice := rollback.how_to_restore(directory):  # A run that is killed cannot say so at its end.
        _log.info(advice)


def _end(context: RunContext, earlier: Progress, error: str | None = None) -> RunResult:
    result = write_summary(context.directory, context.options, earlier, error)
    NodeFiles(context.directory).give_up_ownership()
    return result


def _record_failure(context: RunContext, earlier: Progress, error: BaseException) -> None:
    """Writes the traceback and the summary. If the failure was the disk's, it raises a `RunError` that says so."""
    directory = context.directory
    with contextlib.suppress(OSError):
        trace = privacy.redact("".join(traceback.format_exception(error)))
        directory.log("traceback").write_text(trace, errors="replace")
        _end(context, earlier, privacy.redact(str(error) if isinstance(error, AcmekitError) else one_line(error)))
    if isinstance(error, OSError) and _is_about_the_disk(error, directory):
        raise RunError(f"cannot write to {directory}: {error.strerror}.\nMake room, then resume the run.") from error


def _is_about_the_disk(error: OSError, directory: RunDirectory) -> bool:
    """Whether the run's own writing failed. A simulator's lost connection is an `OSError` too."""
    if user_place(traceback.extract_tb(error.__traceback__)):
        return False
    if error.filename:
        return str(directory) in str(error.filename)
    return error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EROFS)
