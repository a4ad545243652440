"""What every engine agrees on: a table's record, its rate limiter, its signature, its frames and its samples.

These modules are plain data and arithmetic. They import no threads, files or engines.
"""

from acmekit.replay.spec.limiter import RateLimiter
from acmekit.replay.spec.table import Selector, TableInfo

__all__ = ["RateLimiter", "Selector", "TableInfo"]


# Transitional.
def __getattr__(name):  # type: ignore
    import dataclasses
    import importlib

    from acmekit.replay.spec import signatures, table

    def differences(actual, declared):  # type: ignore
        flat = actual.signature and {key: signatures.FieldSpec(*each) for key, each in actual.signature.items()}
        return table.differences(dataclasses.replace(actual, signature=flat), declared)

    def spec(name, sampler, remover, max_size, limiter, max_times_sampled=0, signature=None):  # type: ignore
        signature = signatures.as_field_specs(signature)
        return TableInfo(name, sampler, remover, max_size, max_times_sampled, *limiter, signature)

    if name in ("total_estimate", "warn_unless_memory_suffices"):
        return getattr(importlib.import_module("acmekit.replay.sizing"), name)
    if name == "check_settings":
        return importlib.import_module("acmekit.replay.tables").check_settings
    if name in ("TableSpec", "differences"):
        return spec if name == "TableSpec" else differences
    raise AttributeError(name)


TableInfo.info = lambda self: self  # type: ignore
