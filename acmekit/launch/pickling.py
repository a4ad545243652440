"""Carries a run's context to the processes that run it. Only a launcher's own children ever unpickle one."""

import dataclasses
import os
import pickle
import sys
import types
from pathlib import Path

from acmekit.envs import NamedEnvironment
from acmekit.envs.pickling import dumps, is_in_main, register, registrations
from acmekit.errors import UsageError, one_line
from acmekit.ownership import is_users_file
from acmekit.replay.served import access
from acmekit.training.context import RunContext

MAX_SOURCE_BYTES = 64 * 2**20


def pack(context: RunContext) -> bytes:
    """A context as bytes, with this process's import path and token. A part that cannot travel is refused."""
    for field in dataclasses.fields(context.experiment):
        part = getattr(context.experiment, field.name)
        if isinstance(part, NamedEnvironment) and is_in_main(part.name):
            raise UsageError(f"{part.name} names nothing in another process.\nGive the class or function itself.")
        try:
            pickle.loads(dumps(part))
        except Exception as error:
            raise UsageError(
                f"the experiment's {field.name} cannot be pickled, so it cannot reach another process: "
                f"{one_line(error)}\nCreate locks, files and connections inside it, rather than capturing them."
            ) from None
    return pickle.dumps((sys.path, registrations(), access.token(), dumps(context)))


def unpack(packed: bytes) -> RunContext:
    """The context that `pack` was given. This process gains that one's import path, Gymnasium ids and token."""
    paths, packed_ids, token, context = pickle.loads(packed)
    os.environ[access.TOKEN_VARIABLE] = token
    sys.path += [path for path in paths if path not in sys.path]
    register(packed_ids)
    return pickle.loads(context)


def user_sources() -> dict[str, bytes]:
    """The source of each loaded module that no installer put there, by its path under an import root."""
    sources = {}
    for name, module in list(sys.modules.items()):
        path = vars(module).get("__file__") if isinstance(module, types.ModuleType) else None
        if isinstance(path, str) and not name.startswith("__") and is_users_file(path) and os.path.isfile(path):
            ending = "/__init__.py" if path.endswith("/__init__.py") else ".py"
            sources[name.replace(".", "/") + ending] = Path(path).read_bytes()
    if sum(map(len, sources.values())) > MAX_SOURCE_BYTES:
        raise UsageError(
            f"your modules hold over {MAX_SOURCE_BYTES // 2**20} MiB of source.\nInstall them on each host."
        )
    return sources
