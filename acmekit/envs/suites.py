"""The suites that can be named as `bsuite/...`, `dmc/...` and `mpe2/...`, and Atari."""

import importlib.util
import inspect
import pkgutil
import sys
import warnings
from collections.abc import Callable, Collection, Mapping
from types import ModuleType
from typing import Any

import dm_env
import gymnasium
import pettingzoo

from acmekit.errors import UsageError, missing_extra, suggest

_FRAME_SKIP = 4
_FRAME_STACK = 4
_SCREEN_SIZE = 84


def _optional(module: str, name: str) -> ModuleType:
    """Imports a module of the `envs` extra, or says that the environment `name` needs that extra."""
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # dm-control warns of a missing display, which only a video needs.
            return importlib.import_module(module)
    except ModuleNotFoundError:
        raise missing_extra(name, "envs") from None


def _require_listed(name: str, known: Collection[str]) -> None:
    if name not in known:
        hint = suggest(name, known, f"One that exists is {min(known)}.")
        raise UsageError(f"unknown environment {name!r}. {hint}")


def bsuite(name: str, seed: int | None, arguments: Mapping[str, object]) -> dm_env.Environment:
    """Builds the Behaviour Suite task `bsuite/EXPERIMENT/NUMBER`. The `arguments` override the task's settings."""
    settings_by_id = _optional("bsuite.sweep", name).SETTINGS
    _require_listed(name, [f"bsuite/{task_id}" for task_id in settings_by_id])
    experiment = name.split("/")[1]
    load = _optional("bsuite.bsuite", name).EXPERIMENT_NAME_TO_ENVIRONMENT[experiment]
    settings = dict(settings_by_id[name.removeprefix("bsuite/")])
    if seed is not None and "seed" in inspect.signature(load).parameters:
        settings["seed"] = seed
    settings.update(arguments)
    return load(**settings)


def dmc(name: str, seed: int | None, arguments: Mapping[str, object]) -> dm_env.Environment:
    """Builds the DeepMind Control Suite task `dmc/DOMAIN/TASK`, passing the `arguments` to the task."""
    if sys.version_info >= (3, 13) and not importlib.util.find_spec("dm_control"):
        raise UsageError(
            f"{name} needs dm-control, whose labmaze has no wheel for this Python.\nUse Python 3.12 or 3.11."
        )
    suite = _optional("dm_control.suite", name)
    _require_listed(name, [f"dmc/{domain}/{task}" for domain, task in suite.ALL_TASKS])
    _, domain, task = name.split("/")
    return suite.load(domain, task, task_kwargs={"random": seed, **arguments})


def mpe2(name: str, seed: int | None, arguments: Mapping[str, object]) -> pettingzoo.ParallelEnv:
    """Builds the multi-agent particle task `mpe2/TASK`. A name without its `_vN` gets the installed version.

    The seed is not used here, since PettingZoo takes it at the first reset.
    """
    modules = pkgutil.iter_modules(importlib.import_module("mpe2").__path__)
    known = sorted(f"mpe2/{module.name}" for module in modules if "_v" in module.name)
    versions = [versioned for versioned in known if versioned.rpartition("_v")[0] == name]
    if versions:
        name = versions[-1]
    _require_listed(name, known)
    return importlib.import_module(name.replace("/", ".")).parallel_env(**arguments)


SUITES: dict[str, Callable[[str, int | None, Mapping[str, object]], object]] = {
    "bsuite": bsuite,
    "dmc": dmc,
    "mpe2": mpe2,
}
"""The function that builds a suite's environments, by the first part of their names."""


def is_atari(name: str) -> bool:
    """Whether the name is the Gymnasium id of an Atari game."""
    looks_like_atari = name.startswith("ALE/") or "NoFrameskip" in name
    is_unknown = "/" not in name and name not in gymnasium.registry
    if looks_like_atari or (is_unknown and importlib.util.find_spec("ale_py")):
        ale = _optional("ale_py", name)  # Gymnasium knows the games' ids only after this import.
        ale.ALEInterface.setLoggerMode(ale.LoggerMode.Error)
    return name in gymnasium.registry and "ale_py" in str(gymnasium.spec(name).entry_point)


def atari(name: str, arguments: dict[str, Any]) -> gymnasium.Env:
    """Builds an Atari game whose observations are the last four grey frames, `[4, 84, 84]`.

    It follows Machado et al. (2018): sticky actions in the v5 ids, no no-ops, and no end on a lost life.
    """
    _optional("cv2", name)
    game = gymnasium.make(name, disable_env_checker=True, **{"frameskip": 1, **arguments})
    game = gymnasium.wrappers.AtariPreprocessing(game, noop_max=0, frame_skip=_FRAME_SKIP, screen_size=_SCREEN_SIZE)
    return gymnasium.wrappers.FrameStackObservation(game, _FRAME_STACK, padding_type="zero")


def atari_vector(name: str, size: int) -> gymnasium.vector.VectorEnv:
    """Builds `size` copies of an Atari game in ALE's vector environment, which preprocesses like `atari`, in C++."""
    settings = gymnasium.spec(name).kwargs
    return _optional("ale_py.vector_env", name).AtariVectorEnv(
        settings["game"],
        size,
        repeat_action_probability=settings["repeat_action_probability"],
        frameskip=_FRAME_SKIP,
        stack_num=_FRAME_STACK,
        img_height=_SCREEN_SIZE,
        img_width=_SCREEN_SIZE,
        noop_max=0,
        reward_clipping=False,
        use_fire_reset=False,
    )
