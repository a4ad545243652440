"""Tables made from other tables."""

import re
from typing import Any

from acmekit.replay.backend import load_reverb
from acmekit.replay.tables import TableInfo
from acmekit.trees import Nest


def table_like(info: TableInfo, signature: Nest) -> Any:
    """An empty table with these settings. Reverb does not report a table's extensions, so it has none."""
    reverb = load_reverb()
    return reverb.Table(
        name=info.name,
        sampler=_selector(reverb.selectors, info.sampler),
        remover=_selector(reverb.selectors, info.remover),
        max_size=info.max_size,
        rate_limiter=_limiter(reverb.rate_limiters, info),
        max_times_sampled=info.max_times_sampled,
        signature=signature,
    )


def _selector(selectors: Any, description: str) -> Any:
    name, *arguments = re.findall(r"[^()]+", description)
    return getattr(selectors, name)(*map(float, arguments))


def _limiter(limiters: Any, info: TableInfo) -> Any:
    if not info.has_ratio:
        return limiters.MinSize(info.min_size)
    if (info.samples_per_insert, info.min_size, info.min_diff) == (1, 1, 0) and info.max_diff.is_integer():
        return limiters.Queue(int(info.max_diff))
    return limiters.SampleToInsertRatio(info.samples_per_insert, info.min_size, (info.min_diff, info.max_diff))
