"""Reverb's checkpoints on disk: finding one, and reading which tables it holds."""

from pathlib import Path

from acmekit.errors import UsageError
from acmekit.replay.reverb import conversion, snapshots
from acmekit.replay.reverb.loading import load_tensorflow
from acmekit.replay.spec import TableSpec

_LIMITER_FIELDS = ("samples_per_insert", "min_size_to_sample", "min_diff", "max_diff")


def newest_checkpoint(path: Path) -> Path:
    """The checkpoint that is at this path, in it, or in the run directory there."""
    found = path if (path / "DONE").exists() else snapshots.newest(path / "replay/snapshots") or snapshots.newest(path)
    if not found:
        raise UsageError(f"there is no Reverb checkpoint in {path}.\nGive one, or a run that used --save-replay.")
    return found.resolve()


def table_specs(path: Path) -> list[TableSpec]:
    """What the tables of the newest checkpoint at this path declare."""
    tf = load_tensorflow()
    folder = newest_checkpoint(path)
    # The file of items and the compression both came with Reverb 0.14's layout.
    compression = "ZLIB" if (folder / "items.tfrecord").exists() else ""
    try:
        records = tf.data.TFRecordDataset(str(folder / "tables.tfrecord"), compression)
        return [_table_spec(record) for record in records.as_numpy_iterator()]
    except tf.errors.OpError as error:
        raise UsageError(f"the Reverb checkpoint in {folder} is damaged: {error.message}") from None


def _table_spec(record: bytes) -> TableSpec:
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
    return TableSpec.of(conversion.table_info(info), info.signature)
