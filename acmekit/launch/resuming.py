"""Moved to `acmekit.config.resuming`."""

from acmekit.config import resuming


def require_same_task(saved, config, context):
    resuming.require_same_task(saved, config, context.directory)


def require_same_result(saved, config, context):
    resuming.require_same_result(saved, config, context.directory)


def with_changes(saved, config, context):
    return resuming.with_changes(saved, config, context.directory)
