"""`run`, and the launchers that it chooses from."""

import contextlib
import os

from acmekit.launch import launchpad, manual, processes, ray, single
from acmekit.launch.execution import Launcher, execute
from acmekit.launch.preparation import prepare
from acmekit.runs.logs import notices_of_one_run
from acmekit.runs.summary import RunResult
from acmekit.system.devices import share_the_gpu
from acmekit.system.dispatch import dispatch_synchronously
from acmekit.training import recording
from acmekit.training.experiment import Experiment
from acmekit.training.recording import code_records

_LAUNCHERS: dict[str, Launcher] = {
    "single": single.launch,
    "processes": processes.launch,
    "launchpad": launchpad.launch,
    "ray": ray.launch,
    "manual": manual.launch,
}


def run(
    experiment: Experiment, out: str | os.PathLike[str] | None = None, *, resume: bool = False, **options: object
) -> RunResult:
    """Trains an experiment.

    Args:
        experiment: What to train.
        out: The run directory; by default, a new one under `runs/`.
        resume: Continues the run in `out`, or starts it if there is none. Options that are not given stay as saved.
        **options: The fields of `RunOptions`.

    Returns:
        The fields of summary.json.

    Raises:
        UsageError: For input that it refuses.
        Interrupted: Once it has saved after SIGINT, SIGTERM or SIGHUP.
    """
    share_the_gpu()
    dispatch_synchronously()
    with notices_of_one_run():
        context = prepare(experiment, out, resume, options)
        with contextlib.closing(context.prebuilt):
            code_records.warn_of_what_cannot_be_loaded(experiment)
            return execute(context, recording.describe(context), resume, _LAUNCHERS[context.options.launcher])
