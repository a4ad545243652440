"""Compares the launch that continues a run with what the run has saved."""

import dataclasses
import logging

from acmekit import specs
from acmekit.errors import UsageError
from acmekit.runs import changes
from acmekit.runs.config import RunConfig
from acmekit.runs.identity import Aspect, Identity
from acmekit.training import recording
from acmekit.training.checkpointer import progress_of
from acmekit.training.context import RunContext

_log = logging.getLogger(__name__)


def require_same_task(saved: RunConfig, config: RunConfig, context: RunContext) -> None:
    """Refuses to continue a run as another agent or on another task."""
    for change in Identity.of(saved).differences(Identity.of(config), Aspect.AGENT, Aspect.ENVIRONMENT):
        raise UsageError(f"{context.directory} holds a run of {change.old}, not of {change.new}.\nUse another --out.")
    saved_spec = recording.spaces_of(saved).environment_spec()
    specs.require_same(context.spaces.environment_spec(), saved_spec, "the environment")


def warn_of_unused_changes(saved: RunConfig, config: RunConfig, context: RunContext) -> None:
    """Says how a finished run differs from the one that was asked for, as its result is given unchanged."""
    changes.warn_of_changed_code(saved, config)
    for name, old, new in Identity.of(saved).differences(Identity.of(config), Aspect.SETTINGS, Aspect.SEED):
        _log.warning(f"this run has already finished with {name} {old}, not {new}. Overwrite it, or use another --out.")


def with_changes(saved: RunConfig, config: RunConfig, context: RunContext) -> RunConfig:
    """`config` with the run's history of changes. It warns of the code and the settings that change now."""
    old, wanted = Identity.of(saved), Identity.of(config)
    changes.warn_of_changed_code(saved, config)
    for change in old.differences(wanted, Aspect.SETTINGS, Aspect.SEED):
        _log.warning(f"{change.name} changes from {change.old} to {change.new}")

    differences = old.differences(wanted, Aspect.CODE, Aspect.SETTINGS, Aspect.SEED, Aspect.LAUNCH)
    differences += changes.edited_files(saved, config)
    if not differences:
        return dataclasses.replace(config, changes=saved.changes)
    position = progress_of(context.directory.checkpoints.latest()).counts().position(config.offline)
    return dataclasses.replace(config, changes=changes.extended(saved.changes, differences, position))
