"""Which replay engine a run gets: the memory engine, unless Reverb is asked for or needed."""

import dataclasses
import logging
from collections.abc import Callable, Mapping

from acmekit import acme_compat
from acmekit.errors import UsageError
from acmekit.replay.memory.client import TableNeedsReverb, require_memory_can_run
from acmekit.replay.reverb.loading import NOT_INSTALLED, has_reverb
from acmekit.replay.tables import spec_of
from acmekit.runs.options import RunOptions
from acmekit.runs.summary import RunResult
from acmekit.system.logs import logging_to
from acmekit.training.bound_builder import BoundBuilder
from acmekit.training.context import RunContext
from acmekit.training.experiment import Experiment

_log = logging.getLogger(__name__)


def with_engine(
    options: RunOptions, experiment: Experiment, given: Mapping[str, object], is_resumed: bool
) -> RunOptions:
    """The options with the engine that the builder or the launcher calls for. `given` are the keywords of `run`."""
    is_chosen = _is_chosen(experiment, given)
    if options.replay == "reverb":
        return options
    if acme_compat.needs_reverb(experiment.builder):
        cause = f"{type(experiment.builder).__name__} says needs_reverb = True"
        if not has_reverb():
            raise UsageError(f"{cause}, but {NOT_INSTALLED}.\nInstall acmekit on one of those.")
        if is_chosen:
            raise UsageError(f"{cause}, so it cannot run on the memory engine.\nLeave out --replay memory.")
        return dataclasses.replace(options, replay="reverb")
    if options.launcher == "launchpad" and has_reverb() and not (is_chosen or is_resumed):
        return dataclasses.replace(options, replay="reverb")
    return options


def on_reverb_if_needed(
    attempt: Callable[[RunContext], RunResult], context: RunContext, given: Mapping[str, object]
) -> RunResult:
    """Makes the attempt at a run, and makes it again on Reverb if the memory engine refuses a table's declaration.

    A launcher would have to import TensorFlow to see the tables itself, which every other run would wait for.
    """
    if context.options.replay == "reverb" or _is_chosen(context.experiment, given) or not has_reverb():
        return attempt(context)
    try:
        if context.options.launcher == "manual":  # `serve` reads the engine as soon as the learner has recorded it.
            with logging_to(logging.NullHandler()):
                tables = BoundBuilder(context.experiment, context.spaces).make_tables()
            require_memory_can_run([spec_of(table) for table in tables])
        return attempt(context)
    except TableNeedsReverb as refusal:
        cause = str(refusal).splitlines()[0]
    with logging_to(logging.StreamHandler()):
        _log.info(f"{cause} Starting on Reverb.")
    return attempt(dataclasses.replace(context, options=dataclasses.replace(context.options, replay="reverb")))


def _is_chosen(experiment: Experiment, given: Mapping[str, object]) -> bool:
    return "replay" in given or "replay" in experiment.options
