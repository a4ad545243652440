"""`reverb.Table` and `TableInfo`: reading one into the other, and making a table behave alike on every stack."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Iterator
from types import ModuleType
from typing import TYPE_CHECKING, Any

import tree

from acmekit.errors import UsageError
from acmekit.replay.reverb.loading import load_reverb, load_tensorflow
from acmekit.replay.spec import Selector, TableInfo, signatures
from acmekit.trees import Nest

if TYPE_CHECKING:
    import reverb
    from reverb.cc import schema_pb2


def tensor_specs(signature: Nest) -> Nest:
    """A signature as Reverb takes it, with `tf.TensorSpec`s and only text as keys. None stays None."""
    if signature is None:
        return None
    tf = load_tensorflow()
    specs = tree.map_structure(lambda field: tf.TensorSpec(field.shape, field.dtype, field.name), signature)
    return signatures.with_text_keys(specs)


def describe(table: "reverb.Table | reverb.reverb_types.TableInfo") -> TableInfo:
    """Reads a table, or its `info`."""
    if not hasattr(table, "info"):
        return read_info(table, table.signature)
    info = table.info
    # Reverb 0.7 keeps no list of a table's extensions. Its C++ table names them in its debug string alone.
    has_extensions = "extensions=[" in repr(table).replace("extensions=[]", "")
    return dataclasses.replace(read_info(info, info.signature), has_extensions=has_extensions)


def read_info(info: "schema_pb2.TableInfo", signature: Nest = None) -> TableInfo:
    """Reads Reverb's description of a table. The signature is given separately, as decoding one is slow."""
    limiter = info.rate_limiter_info
    return TableInfo(
        name=info.name,
        sampler=_selector(info.sampler_options),
        remover=_selector(info.remover_options),
        max_size=info.max_size,
        max_times_sampled=max(0, info.max_times_sampled),
        samples_per_insert=limiter.samples_per_insert,
        min_size=limiter.min_size_to_sample,
        min_diff=limiter.min_diff,
        max_diff=limiter.max_diff,
        signature=signatures.as_field_specs(signature),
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


@functools.cache
def patched_reverb() -> ModuleType:
    """The `reverb` module. Version 0.7 is given the `Table.replace` and the `RateLimiter` constructor of 0.14."""
    module = load_reverb()
    if not hasattr(module.Table, "replace"):
        module.Table.replace = _replace
        module.rate_limiters.RateLimiter.__init__ = _init_rate_limiter
    return module


def _init_rate_limiter(self: Any, *arguments: Any, internal_limiter: object = None, **keywords: Any) -> None:
    """Makes a limiter from its four numbers. Reverb 0.7 takes only a C++ limiter, as its subclasses still pass."""
    if len(arguments) == 1 and not keywords:
        (internal_limiter,) = arguments
    self.internal_limiter = internal_limiter or load_reverb().pybind.RateLimiter(*arguments, **keywords)


def _replace(
    self: "reverb.Table",
    name: str | None = None,
    sampler: object = None,
    remover: object = None,
    max_size: int | None = None,
    rate_limiter: object = None,
    max_times_sampled: int | None = None,
    extensions: object = None,
    signature: object = None,
) -> "reverb.Table":
    """An empty table with the settings of this one, but for those given."""
    module, own = load_reverb(), describe(self)
    if own.has_extensions and extensions is None:
        raise UsageError(f"Reverb 0.7 cannot copy the extensions of table {own.name!r}.\nGive them as extensions=.")
    return module.Table(
        name=own.name if name is None else name,
        sampler=sampler or own.sampler.make(module.selectors),
        remover=remover or own.remover.make(module.selectors),
        max_size=own.max_size if max_size is None else max_size,
        rate_limiter=rate_limiter or module.rate_limiters.RateLimiter(*own.rate_limiter),
        max_times_sampled=self.info.max_times_sampled if max_times_sampled is None else max_times_sampled,
        extensions=extensions or (),
        signature=self.info.signature if signature is None else signature,
    )


@contextlib.contextmanager
def counted_by(table: "reverb.Table", read_counts: Callable[[], TableInfo]) -> Iterator[None]:
    """A block in which a table answers with the memory engine's counts. A subclass, or one in use, is left alone."""
    plain_class = load_reverb().Table
    if type(table) is not plain_class:
        yield
        return
    table.read_counts = read_counts
    table.__class__ = _counted_class()
    try:
        yield
    finally:
        table.__class__ = plain_class
        del table.read_counts


@functools.cache
def _counted_class() -> type:
    import reverb

    class TableInMemory(reverb.Table):
        """A table that the memory engine runs. It answers with that engine's counts, as its C++ table stays empty."""

        read_counts: Callable[[], TableInfo]

        @property
        def info(self) -> Any:
            info, counts = super().info, self.read_counts()
            info.current_size = counts.size
            info.rate_limiter_info.insert_stats.completed = counts.inserts
            info.rate_limiter_info.sample_stats.completed = counts.samples
            return info

        def can_sample(self, num_samples: int) -> bool:
            return self.read_counts().can_sample(num_samples)

        def can_insert(self, num_inserts: int) -> bool:
            return self.read_counts().can_insert(num_inserts)

    return TableInMemory
