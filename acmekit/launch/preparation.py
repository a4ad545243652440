"""The checks that come before a run. They need no replay server, and write nothing."""

import dataclasses
import logging
import os
import re
import time
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

from acmekit import acme_compat, settings
from acmekit.builders import registry
from acmekit.errors import UsageError
from acmekit.launch.engine_choice import with_engine
from acmekit.launch.probing import probe
from acmekit.runs import RunDirectory
from acmekit.runs.code import scripts, sources
from acmekit.runs.config import RunConfig
from acmekit.runs.directory import run_that_owns
from acmekit.runs.options import RunOptions, for_resuming
from acmekit.runs.status import SAVING, Status
from acmekit.runs.summary import read_summary
from acmekit.training import recording
from acmekit.training.context import RunContext
from acmekit.training.experiment import Experiment
from acmekit.training.recording import code_records

_log = logging.getLogger(__name__)


def prepare(
    experiment: Experiment,
    out: str | os.PathLike[str] | None,
    resume: bool,
    values: Mapping[str, object],
    overwrite: bool = False,
) -> RunContext:
    """The context of a run, given the arguments of `run`. Raises `UsageError` for one that could not work."""
    scripts.refuse_while_loading()
    if not isinstance(experiment, Experiment):
        raise UsageError(
            f"run takes an Experiment, but it was given {experiment!r:.80}.\n"
            'Make one with acmekit.Experiment.from_preset("dqn", "CartPole-v1").'
        )
    if resume and out is None:
        raise UsageError("there is no directory to resume.\nGive --out with --resume.")
    directory = RunDirectory(_new_path(experiment) if out is None else out)
    require_free(directory, resume or overwrite)
    saved = RunConfig.read(directory) if directory.holds_run() else None  # This refuses another program's config.json.
    if overwrite:
        saved = None
    given = _parse_given({**experiment.options, **values})
    options = parse_options(given if saved else {**experiment.preset_options, **given}, saved)
    experiment = experiment.for_run(given, directory if saved else None)
    options = with_engine(options, experiment, values, is_resumed=saved is not None)
    if overwrite:
        _require_replaceable(directory, resume, options)
    _require_fitting_options(experiment, options)
    if saved and experiment.resolved and saved.builder.name == type(experiment.builder).__name__:
        experiment = _with_saved_code(experiment, experiment.resolved.sources.given.code, saved, directory)
    elif options.init_from and experiment.network_factory is None:
        origin = directory if saved else RunDirectory(options.init_from)  # Its weights would fit no other networks.
        if not saved:
            _require_unedited_networks(origin, type(experiment.builder))
        network_factory = recording.saved_network_factory(origin, type(experiment.builder))
        experiment = dataclasses.replace(experiment, network_factory=network_factory)
    if options.init_from and (overwrite or not directory.checkpoints.folder.exists()):
        RunDirectory(options.init_from).required_checkpoint()
        experiment = recording.as_trained(experiment, RunDirectory(options.init_from))
    elif saved:
        experiment = recording.as_trained(experiment, directory)
    return probe(experiment, options, directory, recording.spaces_of(saved) if saved else None)


def _require_unedited_networks(origin: RunDirectory, builder_class: type) -> None:
    """Refuses to put a run's weights, unasked, into another network than the one that learned them."""
    config = RunConfig.read(origin)
    source = config.networks.source if config.networks and config.builder.name == builder_class.__name__ else None
    path = sources.locate(source, origin, "") if source and "files" in source else None
    if source and path and sources.is_edited(source, path):
        copy = (sources.copy_root(source, origin) or origin.path) / sources.name_of(source)
        raise UsageError(
            f"{path}, or a module that it imports, has changed since it made the networks of {origin}.\n"
            f"Say which to use with {settings.spelled('network')}: a function of that file, or of its copy {copy}."
        )


def _with_saved_code(
    experiment: Experiment, given: Collection[str], saved: RunConfig, directory: RunDirectory
) -> Experiment:
    """The experiment with the run's wrappers, networks and evaluation environment, where it gives none itself."""
    code: dict[str, Any] = {}
    if "wrappers" not in given:
        code["wrappers"] = recording.saved_wrappers(directory)
    if saved.networks and "network_factory" not in given:
        code["network_factory"] = code_records.load(saved.networks, "network_factory", directory)
    if saved.eval_environment and experiment.eval_environment_factory is None:
        code["eval_environment_factory"] = code_records.load(
            saved.eval_environment, "eval_environment_factory", directory
        )
    return dataclasses.replace(experiment, **code)


def _require_replaceable(directory: RunDirectory, resume: bool, options: RunOptions) -> None:
    overwrite = settings.spelled("overwrite")
    if resume:
        raise UsageError(f"{settings.spelled('resume')} continues a run, and {overwrite} replaces it.\nGive only one.")
    if options.launcher == "manual":
        raise UsageError(f"{overwrite} would take the files from under `acmekit serve`.\nUse another --out.")
    if options.init_from and Path(options.init_from).resolve() == directory.path.resolve():
        raise UsageError(f"{overwrite} would delete the run that this one starts from.\nUse another --out.")


def _require_fitting_options(experiment: Experiment, options: RunOptions) -> None:
    """Refuses what would be ignored with this kind of agent."""
    builder = experiment.builder
    if experiment.is_offline and options.launcher != "single":
        raise UsageError(
            f"{type(builder).__name__} is offline, so it has no actors to put in other processes.\n"
            "Train it with the single launcher, which is the default."
        )
    if experiment.callbacks and options.launcher not in ("single", "manual"):
        _log.warning(
            "callbacks run in the learner's process, on copies of all that they use, so this process will not see "
            "what they change. Keep figures with state.log(...), or use the single launcher."
        )
    if acme_compat.is_on_policy(builder):
        has_period = acme_compat.variable_update_period_of(acme_compat.config_of(builder)) != 1
        if options.lockstep or has_period:
            raise UsageError(
                f"{type(builder).__name__} is on-policy, so its actors take new weights for every rollout.\n"
                f"Leave out {settings.spelled('lockstep' if options.lockstep else 'variable_update_period')}."
            )


def _parse_given(values: Mapping[str, object]) -> dict[str, Any]:
    return settings.parse_all(values, settings.describe(RunOptions), "the run's options")


def parse_options(values: Mapping[str, object], saved: RunConfig | None = None) -> RunOptions:
    """The options as a run records them. Where it continues `saved`, those that are not given stay as they were."""
    given = _parse_given(values)
    options = RunOptions(**(for_resuming(saved.options, given) if saved else given))
    if options.init_from:
        return dataclasses.replace(options, init_from=str(RunDirectory(options.init_from)))
    return options


def require_free(directory: RunDirectory, may_hold_run: bool) -> None:
    """Refuses a directory in which a run would overwrite something."""
    if other := run_that_owns(directory.path):
        raise UsageError(f"{directory} is among the files of the run in {other}.\nUse another --out.")
    if not directory.holds_run() and (taken := directory.entries_in_the_way()):
        raise UsageError(
            f"{directory} has no config.json, but has {', '.join(taken)}, which a run would overwrite.\n"
            "Use another --out."
        )
    if directory.holds_run() and not may_hold_run:
        raise UsageError(
            f"{directory} already holds a run.\n"
            "Add --resume (resume=True in Python) to continue it or --overwrite (overwrite=True) to replace it, "
            "or use another --out."
        )


def require_checkpoints(directory: RunDirectory) -> None:
    """Refuses a run that has lost its checkpoints, as starting it again would erase its metrics."""
    if directory.checkpoints.count() or not any(directory.path.glob("metrics/*.csv")):
        return
    summary, status = read_summary(directory), Status.read(directory) or Status()
    # The mark is a hidden file, which a copy of the run may have lost. Its ending tells too.
    ended_with_save = summary and summary.status != "failed" and (status.finished or SAVING in status.seconds_spent)
    if directory.checkpoint_mark.exists() or ended_with_save:
        raise UsageError(
            f"the checkpoints of {directory} are gone, so it would start again at step 0 and erase its metrics.\n"
            "Restore checkpoints/, or use another --out. To start again here, delete metrics/ too."
        )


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
