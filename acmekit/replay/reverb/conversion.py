"""Reverb's tables, protocol buffers and tensor specs, read into acmekit's neutral values or made from them."""

import dataclasses
from typing import TYPE_CHECKING

from acmekit.replay import signatures
from acmekit.replay.reverb.loading import load_tensorflow
from acmekit.replay.spec import Selector, TableInfo, TableSpec
from acmekit.trees import Nest

if TYPE_CHECKING:
    import reverb
    from reverb.cc import schema_pb2


def tensor_specs(spec: Nest) -> Nest:
    """The signature of a nest of specs or example arrays, as `tf.TensorSpec`s."""
    return signatures.with_text_keys(signatures.build(spec, load_tensorflow().TensorSpec))


def message_signature() -> Nest:
    """The signature of a table whose items are byte strings."""
    tf = load_tensorflow()
    return tf.TensorSpec((), tf.string)


def is_reverb_info(thing: object) -> bool:
    """Whether this is Reverb's description of a table, as `Table.info` and `Client.server_info` give it."""
    return hasattr(thing, "rate_limiter_info")


def table_info(info: "schema_pb2.TableInfo", signature: Nest = None) -> TableInfo:
    """Reads Reverb's description of a table. The signature is given apart, as decoding one is slow."""
    limiter = info.rate_limiter_info
    return TableInfo(
        name=info.name,
        sampler=str(_selector(info.sampler_options)),
        remover=str(_selector(info.remover_options)),
        max_size=info.max_size,
        max_times_sampled=max(0, info.max_times_sampled),
        samples_per_insert=limiter.samples_per_insert,
        min_size=limiter.min_size_to_sample,
        min_diff=limiter.min_diff,
        max_diff=limiter.max_diff,
        signature=None if signature is None else signatures.columns(signature),
        size=info.current_size,
        inserts=limiter.insert_stats.completed,
        samples=limiter.sample_stats.completed,
        inserts_waited=info.table_worker_time.waiting_for_sampling_ms / 1000,
        samples_waited=info.table_worker_time.waiting_for_inserts_ms / 1000,
    )


def _selector(options: "schema_pb2.KeyDistributionOptions") -> Selector:
    kind = options.WhichOneof("distribution")
    if kind == "prioritized":
        return Selector("Prioritized", options.prioritized.priority_exponent)
    if kind == "heap":
        return Selector("MinHeap" if options.heap.min_heap else "MaxHeap")
    return Selector(str(kind).capitalize())


def spec_of_table(table: "reverb.Table") -> TableSpec:
    """What a Reverb table declares."""
    info = table.info
    # Reverb 0.7 keeps no list of a table's extensions. Its C++ table names them in its debug string alone.
    has_extensions = "extensions=[" in repr(table).replace("extensions=[]", "")
    return dataclasses.replace(TableSpec.of(table_info(info), info.signature), has_extensions=has_extensions)
