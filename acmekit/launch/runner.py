"""`run`, and the launchers that it chooses from."""

import contextlib
import dataclasses
import os
from collections.abc import Mapping, Sequence

from acmekit.errors import Interrupted
from acmekit.launch import launchpad, manual, processes, ray, single
from acmekit.launch.engine_choice import on_reverb_if_needed
from acmekit.launch.execution import Launcher, execute
from acmekit.launch.preparation import prepare
from acmekit.runs.summary import RunResult, read_files_now
from acmekit.system.devices import dispatch_synchronously, share_the_gpu
from acmekit.system.logs import notices_of_one_run
from acmekit.training import recording
from acmekit.training.context import RunContext
from acmekit.training.experiment import Experiment, as_callbacks
from acmekit.training.recording import code_records
from acmekit.training.run_state import Callback

_LAUNCHERS: dict[str, Launcher] = {
    "single": single.launch,
    "processes": processes.launch,
    "launchpad": launchpad.launch,
    "ray": ray.launch,
    "manual": manual.launch,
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
        return read_files_now(carry_out(experiment, out, resume, overwrite, options))
    except Interrupted as interrupted:
        read_files_now(interrupted.result)
        raise


def carry_out(
    experiment: Experiment,
    out: str | os.PathLike[str] | None,
    resume: bool,
    overwrite: bool,
    options: Mapping[str, object],
) -> RunResult:
    """`run`, for a caller that has no use for the metrics."""
    share_the_gpu()
    dispatch_synchronously()
    with notices_of_one_run():
        context = prepare(experiment, out, resume, options, overwrite)
        with contextlib.closing(context.prebuilt):
            code_records.warn_of_what_cannot_be_loaded(experiment)
            launcher = _LAUNCHERS[context.options.launcher]

            def attempt(context: RunContext) -> RunResult:
                return execute(context, recording.describe(context), resume, launcher, overwrite=overwrite)

            return on_reverb_if_needed(attempt, context, options)
