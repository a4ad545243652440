"""Moved to `acmekit.config.recording`."""

import dataclasses
import importlib


def __getattr__(name):
    if name in ("spaces_of", "rebuild", "warn_of_differences", "saved_wrappers", "saved_network_factory"):
        return getattr(importlib.import_module("acmekit.config.recording"), name)
    raise AttributeError(name)


def describe(context):
    options = dataclasses.replace(context.options, num_envs=context.num_envs)
    recording = importlib.import_module("acmekit.config.recording")
    return recording.describe(context.experiment, options, context.spaces, context.directory)


def as_trained(experiment, origin, mark=None):
    return importlib.import_module("acmekit.config.recording").as_trained(experiment, origin) if mark else experiment
