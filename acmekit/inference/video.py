"""Films an environment."""

import contextlib
import os
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np

from acmekit.envs import EnvironmentBatch
from acmekit.errors import UsageError

_FRAMES_PER_SECOND = 30


@contextlib.contextmanager
def filming(name: str | None, environments: EnvironmentBatch) -> Iterator[Callable[[], None]]:
    """Yields a function that adds the current frame to the video of this name, if there is one."""
    if name is None:
        yield lambda: None
        return
    path = Path(name).expanduser().absolute()
    formats: dict[str, dict[str, float]] = {
        ".mp4": {"fps": _FRAMES_PER_SECOND, "macro_block_size": 2},
        ".gif": {"duration": 1000 / _FRAMES_PER_SECOND},
    }
    if path.suffix.lower() not in formats:
        raise UsageError(f"cannot tell the video format of {name}.\nIts name must end in .mp4 or .gif.")
    environments.reset()
    if not isinstance(environments.render(), np.ndarray):
        raise UsageError("this environment draws no frames.\nGive it a render() for the render mode 'rgb_array'.")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.touch()
    except OSError as error:
        raise UsageError(f"cannot write {path}: {error.strerror}.") from None
    # Otherwise ffmpeg is started by a fork that runs Python, which can hang beside JAX's threads.
    os.environ.setdefault("IMAGEIO_FFMPEG_NO_PREVENT_SIGINT", "1")
    import imageio  # Here, so that training does not wait for it.

    with imageio.get_writer(path, **formats[path.suffix.lower()]) as writer:
        writer.append_data(environments.render())
        yield lambda: writer.append_data(environments.render())
