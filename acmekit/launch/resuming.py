"""Compares the launch that continues a run with what the run has saved."""

import dataclasses
import logging

from acmekit import specs
from acmekit.errors import UsageError
from acmekit.runs import changes
from acmekit.runs.config import RunConfig
from acmekit.runs.identity import Aspect, Difference, Identity
from acmekit.settings import spelled
from acmekit.training import recording
from acmekit.training.checkpointer import progress_of
from acmekit.training.context import RunContext

_log = logging.getLogger(__name__)

# The launcher and the engine are not among them, as a resume may have to choose others by itself.
_OPTIONS_OF_A_RESULT = ("num_envs", "init_from", "eval_episodes", "eval_max_steps")


def require_same_task(saved: RunConfig, config: RunConfig, context: RunContext) -> None:
    """Refuses to continue a run as another agent or on another task."""
    for change in Identity.of(saved).differences(Identity.of(config), Aspect.AGENT, Aspect.ENVIRONMENT):
        raise UsageError(f"{context.directory} holds a run of {change.old}, not of {change.new}.\nUse another --out.")
    saved_spec = recording.spaces_of(saved).environment_spec()
    specs.require_same(context.spaces.environment_spec(), saved_spec, "the environment")


def require_same_result(saved: RunConfig, config: RunConfig, context: RunContext) -> None:
    """Refuses to give a finished run's result for another run than the one that it was."""
    differences = Identity.of(saved).differences(Identity.of(config), Aspect.SETTINGS, Aspect.SEED, Aspect.CODE)
    for name in _OPTIONS_OF_A_RESULT:
        differences.append(Difference(name, getattr(saved.options, name), getattr(config.options, name)))
    for name, old, new in differences:
        if old != new and name not in config.run_shares:
            what = (
                f"other code for its {name.removesuffix('_code')}"
                if name.endswith("_code")
                else f"{name} {old}, not {new}"
            )
            length = spelled("updates" if config.offline else "steps")
            raise UsageError(
                f"the run in {context.directory} has already finished with {what}.\n"
                f"Raise {length} to go on with the change, overwrite the run, or use another --out."
            )
    changes.warn_of_changed_code(saved, config)


def with_changes(saved: RunConfig, config: RunConfig, context: RunContext) -> RunConfig:
    """`config` with the run's history. It warns of the code, the settings and the data that change now."""
    config = dataclasses.replace(config, preset=saved.preset, given=sorted({*saved.given, *config.given}))
    old, wanted = Identity.of(saved), Identity.of(config)
    changes.warn_of_changed_code(saved, config)
    for name, before, now in old.differences(wanted, Aspect.SETTINGS, Aspect.SEED):
        if name in config.run_shares:
            _log.info(f"{name} follows the run's length, from {before} to {now}")
        else:
            _log.warning(f"{name} changes from {before} to {now}")

    differences = old.differences(wanted, Aspect.CODE, Aspect.SETTINGS, Aspect.SEED, Aspect.LAUNCH)
    differences += changes.edited_files(saved, config)
    if not differences:
        return dataclasses.replace(config, changes=saved.changes)
    position = progress_of(context.directory.checkpoints.latest()).counts().position(config.offline)
    return dataclasses.replace(config, changes=changes.extended(saved.changes, differences, position))
