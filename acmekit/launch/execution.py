"""Hands a prepared run to a launcher, and writes the summary however it ends."""

import contextlib
import dataclasses
import errno
import logging
import traceback
from collections.abc import Callable, Iterator

from acmekit import privacy
from acmekit.errors import AcmekitError, Interrupted, RunError, UsageError, one_line, user_place
from acmekit.launch.preparation import require_checkpoints, require_free
from acmekit.launch.progress import showing_progress
from acmekit.launch.resuming import require_same_result, require_same_task, with_changes
from acmekit.launch.stop_message import stop_message, unsaved_work
from acmekit.runs import RunDirectory, overwriting
from acmekit.runs.code import sources
from acmekit.runs.config import RunConfig
from acmekit.runs.identity import Identity, has_work_left
from acmekit.runs.nodes import NodeFiles
from acmekit.runs.status import Status
from acmekit.runs.summary import RunResult, read_summary
from acmekit.system.stopping import Stop, Stopped
from acmekit.training.context import RunContext
from acmekit.training.recording import snapshot_notes

_log = logging.getLogger(__name__)

Launcher = Callable[[RunContext, Stop], None]
"""Carries out a run, and returns or raises `Stopped` when it has ended."""


def execute(
    context: RunContext,
    config: RunConfig,
    resume: bool,
    launcher: Launcher,
    stop: Stop | None = None,
    overwrite: bool = False,
) -> RunResult:
    """Takes the run directory's lock, and trains unless the run there is already done. See `run`."""
    directory = context.directory
    stop = Stop() if stop is None else stop
    with directory.lock(), _room_for_a_run(directory, resume, overwrite):
        saved = RunConfig.read(directory) if directory.holds_run() and not overwrite else None
        progress = showing_progress(directory, config.steps, context.options.progress, config.offline)
        with stop.on_signals(), progress:
            if saved:
                wanted = Identity.of(config)
                require_same_task(saved, config, context)
                summary = read_summary(directory)
                if summary and not has_work_left(Identity.of(saved), summary, wanted):
                    require_same_result(saved, config, context)
                    _rename(directory, config.options.name)
                    _say_how_to_go_on(summary, wanted)
                    return summary
                config = with_changes(saved, config, context)
                require_checkpoints(directory)
                snapshot_notes.write_missing(directory)
            result = _attempt(context, config, launcher, stop)
            if result.status == "finished":
                overwriting.discard_previous_runs(directory)
            elif loss := unsaved_work(directory, result):
                _log.warning(loss)
    if result.status == "stopped" and stop.signal_number:
        raise Interrupted(stop.signal_number, result, stop_message(directory, in_python=True))
    return result


@contextlib.contextmanager
def _room_for_a_run(directory: RunDirectory, resume: bool, overwrite: bool) -> Iterator[None]:
    """A block in which the directory is free, or holds the run to resume. A refusal leaves it as it was."""
    with directory.undone_if_refused():
        require_free(directory, resume or overwrite)  # Again, now that nobody else can start one.
        directory.wait_for_learner()
        overwriting.recover(directory)
        is_replacing = overwrite and directory.holds_run()
        try:
            with overwriting.replacing_run(directory) if is_replacing else contextlib.nullcontext():
                yield
        finally:
            if advice := overwriting.how_to_restore(directory):
                _log.warning(advice)


def _rename(directory: RunDirectory, name: str | None) -> None:
    content = directory.config()
    if content["options"].get("name") != name:
        content["options"]["name"] = name
        directory.write("config", content)


def _say_how_to_go_on(summary: RunResult, wanted: Identity) -> None:
    position, unit = summary.counts().position(wanted.offline), "update" if wanted.offline else "step"
    if position >= wanted.steps:
        _log.info(f"this run is already finished, at {unit} {position:,}; raise --{unit}s to go on")
    else:
        _log.info(f"this run has already finished early; to go on, raise --{unit}s or --stop-at-return")


class _EarlierLaunch:
    """The files that a new launch replaces, kept so that a refused one can leave the run as it was."""

    def __init__(self, directory: RunDirectory) -> None:
        self.status = Status.read(directory) or Status()
        self._directory = directory
        self._contents = {name: directory.read(name) for name in ("config", "summary", "status")}

    def can_be_restored(self) -> bool:
        """Whether the new launch has learned nothing, and saved nothing that would be left without a config."""
        status = Status.read(self._directory) or Status()
        if status.learner_steps > self.status.learner_steps:
            return False
        return bool(self._contents["config"]) or not self._directory.checkpoints.folder.exists()

    def restore(self) -> None:
        """Puts the files back."""
        for name, content in self._contents.items():
            if content:
                self._directory.write(name, content)
            else:
                self._directory.remove(name)


def _attempt(context: RunContext, config: RunConfig, launcher: Launcher, stop: Stop) -> RunResult:
    directory = context.directory
    earlier = _EarlierLaunch(directory)
    try:
        _begin(directory, config)
        with contextlib.suppress(Stopped):
            launcher(context, stop)
    except BaseException as error:
        stop.is_protected = True
        if isinstance(error, UsageError) and earlier.can_be_restored():
            earlier.restore()
            raise
        with contextlib.suppress(OSError):
            trace = privacy.redact("".join(traceback.format_exception(error)))
            directory.log("traceback").write_text(trace, errors="replace")
            message = str(error) if isinstance(error, AcmekitError) else one_line(error)
            _summarise(context, earlier.status, privacy.redact(message))
        if isinstance(error, OSError) and _is_about_the_disk(error, directory):
            message = f"cannot write to {directory}: {error.strerror}.\nMake room, then resume the run."
            raise RunError(message) from error
        raise
    stop.is_protected = True
    return _summarise(context, earlier.status)


def _is_about_the_disk(error: OSError, directory: RunDirectory) -> bool:
    """Whether the run's own writing failed. A simulator's lost connection is an `OSError` too."""
    if user_place(traceback.extract_tb(error.__traceback__)):
        return False
    if error.filename:
        return str(directory) in str(error.filename)
    return error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EROFS)


def _begin(directory: RunDirectory, config: RunConfig) -> None:
    for record in config.code().values():
        if record.source:
            sources.keep_copy(record.source, directory)
    directory.remove("summary")
    directory.remove("status")
    directory.write("config", config.to_json())
    NodeFiles(directory).take_ownership()
    agent = f"{config.builder.label} ({config.builder.reference or config.builder.name})"
    _log.info(
        f"training {agent} for {config.steps:,} {'updates' if config.offline else 'steps'} (seed {config.seed}, "
        f"preset {config.preset or 'none'}, launcher {config.options.launcher}, replay {config.options.replay}) "
        f"in {directory}"
    )
    if advice := overwriting.how_to_restore(directory):  # A run that is killed cannot say so at its end.
        _log.info(advice)


def _summarise(context: RunContext, earlier_status: Status, error: str | None = None) -> RunResult:
    """Writes summary.json. A launch that ended before it wrote a status has the figures of the one before."""
    status = Status.read(context.directory)
    if error:
        outcome = "failed"
    elif status and status.finished:
        outcome = "finished"
    else:
        outcome = "stopped"
    ending = {
        "status": outcome,
        "launcher": context.options.launcher,
        "replay": context.options.replay,
        "error": error,
        "out": str(context.directory),
    }
    result = RunResult.of(dataclasses.asdict(status or earlier_status) | ending)
    context.directory.write("summary", dict(result))
    NodeFiles(context.directory).give_up_ownership()
    return result
