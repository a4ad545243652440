"""The suites that can be named as `bsuite/...`, `dmc/...` and `mpe2/...`, and Atari."""

import importlib.util
import inspect
import pkgutil
import sys
import warnings
from collections.abc import Collection
from typing import Any

import gymnasium

from acmekit.errors import UsageError, missing_extra, suggest

_FRAME_SKIP, _FRAME_STACK, _SCREEN_SIZE = 4, 4, 84


def _optional(module: str, name: str) -> Any:
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # dm-control warns of a missing display, which only a video needs.
            return importlib.import_module(module)
    except ModuleNotFoundError:
        raise missing_extra(name, "envs") from None


def _require_listed(name: str, known: Collection[str]) -> None:
    if name not in known:
        raise UsageError(f"unknown environment {name!r}. {suggest(name, known, f'One that exists is {min(known)}.')}")


def bsuite(name: str, seed: int | None, arguments: dict[str, Any]) -> Any:
    settings = _optional("bsuite.sweep", name).SETTINGS
    _require_listed(name, [f"bsuite/{each}" for each in settings])
    load = _optional("bsuite.bsuite", name).EXPERIMENT_NAME_TO_ENVIRONMENT[name.split("/")[1]]
    seeding = {"seed": seed} if seed is not None and "seed" in inspect.signature(load).parameters else {}
    return load(**{**settings[name.removeprefix("bsuite/")], **seeding, **arguments})


def dmc(name: str, seed: int | None, arguments: dict[str, Any]) -> Any:
    if sys.version_info >= (3, 13) and not importlib.util.find_spec("dm_control"):
        raise UsageError(
            f"{name} needs dm-control, whose labmaze has no wheel for this Python.\nUse Python 3.12 or 3.11."
        )
    suite = _optional("dm_control.suite", name)
    _require_listed(name, [f"dmc/{domain}/{task}" for domain, task in suite.ALL_TASKS])
    return suite.load(*name.split("/")[1:], task_kwargs={"random": seed, **arguments})


def mpe2(name: str, seed: int | None, arguments: dict[str, Any]) -> Any:
    """A name without its version gets the installed one."""
    modules = pkgutil.iter_modules(importlib.import_module("mpe2").__path__)
    known = sorted(f"mpe2/{module.name}" for module in modules if "_v" in module.name)
    name = next((each for each in reversed(known) if each.rpartition("_v")[0] == name), name)
    _require_listed(name, known)
    return importlib.import_module(name.replace("/", ".")).parallel_env(**arguments)


SUITES = {"bsuite": bsuite, "dmc": dmc, "mpe2": mpe2}


def is_atari(name: str) -> bool:
    """Importing ale-py registers its ids, so this does that for a name that Gymnasium does not know yet."""
    if (
        name.startswith("ALE/")
        or "NoFrameskip" in name
        or ("/" not in name and name not in gymnasium.registry and importlib.util.find_spec("ale_py"))
    ):
        ale = _optional("ale_py", name)
        ale.ALEInterface.setLoggerMode(ale.LoggerMode.Error)
    return name in gymnasium.registry and "ale_py" in str(gymnasium.spec(name).entry_point)


def atari(name: str, arguments: dict[str, Any]) -> gymnasium.Env:
    """The protocol of Machado et al. (2018): sticky actions in the v5 ids, no no-ops, and no end on a lost life."""
    _optional("cv2", name)
    game = gymnasium.make(name, disable_env_checker=True, **{"frameskip": 1, **arguments})
    game = gymnasium.wrappers.AtariPreprocessing(game, noop_max=0, frame_skip=_FRAME_SKIP, screen_size=_SCREEN_SIZE)
    return gymnasium.wrappers.FrameStackObservation(game, _FRAME_STACK, padding_type="zero")


def atari_vector(name: str, size: int) -> gymnasium.vector.VectorEnv:
    """The same preprocessing, done in C++ by ALE's own vector environment."""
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
