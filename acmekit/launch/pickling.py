"""Carries a run's context to the processes that run it. Only a launcher's own children ever unpickle one."""

import contextlib
import dataclasses
import io
import marshal
import os
import pickle
import sys
import sysconfig
import types
from pathlib import Path
from typing import Any

import cloudpickle
import gymnasium
from gymnasium.envs.registration import EnvSpec, load_env_creator

from acmekit.envs import NamedEnvironment
from acmekit.errors import UsageError, one_line
from acmekit.replay.served import access
from acmekit.training.context import RunContext

MAX_SOURCE_BYTES = 64 * 2**20
PACKAGE_FOLDER = Path(__file__).parents[1]


class _Pickler(cloudpickle.Pickler):
    def reducer_override(self, thing: object) -> Any:
        """How to rebuild an object. For compiled code, cloudpickle's own way names every file "<dynamic-code>"."""
        if isinstance(thing, types.CodeType):
            return marshal.loads, (marshal.dumps(thing),)
        return super().reducer_override(thing)


def dumps(thing: object) -> bytes:
    """As `cloudpickle.dumps`, but code keeps its file names, so that an error can name the user's line."""
    file = io.BytesIO()
    _Pickler(file).dump(thing)
    return file.getvalue()


def pack(context: RunContext) -> bytes:
    """A context as bytes, with this process's import path and token. A part that cannot travel is refused."""
    for field in dataclasses.fields(context.experiment):
        part = getattr(context.experiment, field.name)
        if isinstance(part, NamedEnvironment) and _is_in_main(part.name):
            raise UsageError(f"{part.name} names nothing in another process.\nGive the class or function itself.")
        try:
            pickle.loads(dumps(part))
        except Exception as error:
            raise UsageError(
                f"the experiment's {field.name} cannot be pickled, so it cannot reach another process: "
                f"{one_line(error)}\nCreate locks, files and connections inside it, rather than capturing them."
            ) from None
    return pickle.dumps((sys.path, _registrations(), access.token(), dumps(context)))


def _registrations() -> list[bytes]:
    """The Gymnasium ids that this process has registered, which a fresh one would not know."""
    packed = []
    for spec in gymnasium.registry.values():
        if not str(spec.entry_point).startswith("gymnasium."):
            with contextlib.suppress(Exception):  # It matters only if it is used, and then it is named as unknown.
                packed.append(dumps(_by_value(spec)))
    return packed


def _by_value(spec: EnvSpec) -> EnvSpec:
    """A spec with the classes that it names in this script or notebook, as another process has another `__main__`."""
    entry_points = {name: getattr(spec, name) for name in ("entry_point", "vector_entry_point")}
    loaded = {name: load_env_creator(text) for name, text in entry_points.items() if _is_in_main(text)}
    return dataclasses.replace(spec, **loaded)  # type: ignore[arg-type]


def _is_in_main(reference: object) -> bool:
    return isinstance(reference, str) and reference.startswith("__main__:")


def unpack(packed: bytes) -> RunContext:
    """The context that `pack` was given. This process gains that one's import path, Gymnasium ids and token."""
    paths, registrations, token, context = pickle.loads(packed)
    os.environ[access.TOKEN_VARIABLE] = token
    sys.path += [path for path in paths if path not in sys.path]
    for registration in registrations:
        with contextlib.suppress(Exception):
            spec = pickle.loads(registration)
            gymnasium.registry.setdefault(spec.id, spec)
    return pickle.loads(context)


def user_sources() -> dict[str, bytes]:
    """The source of each loaded module that no installer put there, by its path under an import root."""
    installed = (sysconfig.get_path("stdlib"), sys.base_prefix + "/lib", str(PACKAGE_FOLDER) + os.sep)
    sources = {}
    for name, module in list(sys.modules.items()):
        path = vars(module).get("__file__") if isinstance(module, types.ModuleType) else None
        if not isinstance(path, str) or not path.endswith(".py") or name.startswith("__"):
            continue
        if "-packages/" not in path and not path.startswith(installed) and os.path.isfile(path):
            ending = "/__init__.py" if path.endswith("/__init__.py") else ".py"
            sources[name.replace(".", "/") + ending] = Path(path).read_bytes()
    if sum(map(len, sources.values())) > MAX_SOURCE_BYTES:
        raise UsageError(
            f"your modules hold over {MAX_SOURCE_BYTES // 2**20} MiB of source.\nInstall them on each host."
        )
    return sources
