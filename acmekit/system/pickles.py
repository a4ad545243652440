"""Pickles users' code as cloudpickle does, but keeps its file names, so that an error can name the user's line."""

import io
import marshal
import types
from typing import Any

import cloudpickle


class _Pickler(cloudpickle.Pickler):
    def reducer_override(self, thing: object) -> Any:
        """How to rebuild an object. For compiled code, cloudpickle's own way names every file "<dynamic-code>"."""
        if isinstance(thing, types.CodeType):
            return marshal.loads, (marshal.dumps(thing),)
        return super().reducer_override(thing)


def dumps(thing: object) -> bytes:
    """Bytes that `pickle.loads` reads, in the same version of Python."""
    file = io.BytesIO()
    _Pickler(file).dump(thing)
    return file.getvalue()
