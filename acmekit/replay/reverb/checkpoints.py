"""Reverb's checkpoints on disk: a folder that acmekit numbers and prunes, and the tables that a checkpoint holds.

Reverb names a checkpoint after the local time, and finds the newest by globbing its folder and sorting the names. That
fails when the clock goes back or the path has a bracket. So it writes into a staging folder, and looks for nothing.
"""

import contextlib
import datetime
import os
import re
import shutil
from collections.abc import Iterator
from pathlib import Path

from acmekit.errors import UsageError
from acmekit.replay.reverb.loading import load_tensorflow
from acmekit.replay.reverb.tables import read_info
from acmekit.replay.spec import TableInfo

_STAGING = ".staging"
_DONE = "DONE"
_GLOB_CHARACTERS = frozenset("*?[\\")
_LIMITER_FIELDS = ("samples_per_insert", "min_size_to_sample", "min_diff", "max_diff")


def newest_in(folder: Path) -> Path | None:
    """The latest complete checkpoint in the folder, if there is one."""
    return max(_complete(folder / _STAGING) or _complete(folder), key=_age_order, default=None)


def _complete(folder: Path) -> list[Path]:
    return [marker.parent for marker in folder.glob(f"*/{_DONE}")]


def _age_order(checkpoint: Path) -> tuple[int, float, str]:
    """Numbered checkpoints follow those that still have Reverb's names, which are times with their time zone."""
    name = checkpoint.name
    if name.isdecimal():
        return 2, int(name), name
    try:
        return 1, datetime.datetime.fromisoformat(re.sub(r"\.\d+", "", name)).timestamp(), name
    except ValueError:
        return 0, 0, name


@contextlib.contextmanager
def staging(folder: Path) -> Iterator[str]:
    """The path of an empty place for Reverb to write to, until the block ends. It has no glob characters."""
    path = folder.resolve() / _STAGING
    if left_over := newest_in(path):
        keep(left_over)
    shutil.rmtree(path, ignore_errors=True)
    with_glob_characters = [each for each in (path, *path.parents) if _GLOB_CHARACTERS.intersection(each.name)]
    if not with_glob_characters:
        yield str(path)
        return
    # The kernel's link to an open folder needs no other folder, and goes away however this process ends.
    linked = with_glob_characters[0]
    linked.mkdir(parents=True, exist_ok=True)
    descriptor = os.open(linked, os.O_RDONLY)
    try:
        yield str(Path("/proc/self/fd").resolve() / str(descriptor) / path.relative_to(linked))
    finally:
        os.close(descriptor)


def keep(checkpoint: Path) -> Path:
    """Gives a staged checkpoint the next number, deletes the earlier ones, and returns where it now is.

    One that is not staged, or cannot be seen from this host, is left as it is. Its server keeps it at its next start.
    """
    if checkpoint.parent.name != _STAGING or not os.path.exists(checkpoint / _DONE):
        return checkpoint
    checkpoint = checkpoint.resolve()
    folder = checkpoint.parent.parent
    earlier = [each for each in folder.iterdir() if (each / _DONE).exists() or (each / "tables.tfrecord").exists()]
    number = 1 + max((int(each.name) for each in folder.iterdir() if each.name.isdecimal()), default=0)
    kept = checkpoint.rename(folder / f"{number:06}")
    for each in earlier:
        shutil.rmtree(each, ignore_errors=True)
    return kept


def newest_checkpoint(path: Path) -> Path:
    """The checkpoint that is at this path, in it, or in the run directory there."""
    if (path / _DONE).exists():
        return path.resolve()
    found = newest_in(path / "replay/snapshots") or newest_in(path)
    if not found:
        raise UsageError(f"there is no Reverb checkpoint in {path}.\nGive one, or a run that used --save-replay.")
    return found.resolve()


def describe_tables(path: Path) -> list[TableInfo]:
    """The settings of the tables in the newest checkpoint at this path."""
    tf = load_tensorflow()
    folder = newest_checkpoint(path)
    # The file of items and the compression both came with Reverb 0.14's layout.
    compression = "ZLIB" if (folder / "items.tfrecord").exists() else ""
    try:
        records = tf.data.TFRecordDataset(str(folder / "tables.tfrecord"), compression)
        return [_read_table(record) for record in records.as_numpy_iterator()]
    except tf.errors.OpError as error:
        raise UsageError(f"the Reverb checkpoint in {folder} is damaged: {error.message}") from None


def _read_table(record: bytes) -> TableInfo:
    from reverb import reverb_types
    from reverb.cc import schema_pb2
    from reverb.cc.checkpointing import checkpoint_pb2

    saved = checkpoint_pb2.PriorityTableCheckpoint.FromString(record)
    message = schema_pb2.TableInfo(
        name=saved.table_name,
        sampler_options=saved.sampler,
        remover_options=saved.remover,
        max_size=saved.max_size,
        max_times_sampled=saved.max_times_sampled,
        rate_limiter_info={name: getattr(saved.rate_limiter, name) for name in _LIMITER_FIELDS},
        signature=saved.signature if saved.HasField("signature") else None,
    )
    info = reverb_types.TableInfo.from_serialized_proto(message.SerializeToString())  # This decodes the signature.
    return read_info(info, info.signature)
