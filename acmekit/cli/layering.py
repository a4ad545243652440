"""Moved to `request`."""

import dataclasses
from collections.abc import Mapping
from typing import Any

from acmekit import acme_compat
from acmekit.builders import registry
from acmekit.cli.request import WRAPPER_HELP, Request, make_parser, read_request
from acmekit.config.experiment import Experiment
from acmekit.config.files import environment_argument

__all__ = ["WRAPPER_HELP", "Request", "apply_settings", "environment_argument", "make_parser", "read_request"]


def apply_settings(experiment: Experiment, values: Mapping[str, Any]) -> tuple[Experiment, dict[str, Any]]:
    """The experiment with those of the values that are its own, and the rest, which are options of the run."""
    options = dict(values)
    builder = experiment.builder
    changes = {name: options.pop(name) for name in registry.config_fields(type(builder)) if name in options}
    if changes:
        builder = acme_compat.with_settings(builder, changes)
    steps = options.pop("steps", experiment.max_num_actor_steps)
    seed = options.pop("seed", experiment.seed)
    updates = options.pop("updates", experiment.updates)
    changed = dataclasses.replace(experiment, builder=builder, max_num_actor_steps=steps, seed=seed, updates=updates)
    return changed, options
