"""The names under which the metrics of one loss, or of several, are logged."""

import collections
from collections.abc import Collection, Sequence

PER_LOSS_METRICS = ("loss", "gradient_norm")
"""Every loss reports these."""


def logged_names(trained: Sequence[tuple[str, ...]], reported: Sequence[Collection[str]]) -> list[dict[str, str]]:
    """For each loss, the name under which each of its metrics is logged.

    Among several losses, a name that more than one of them reports gets the loss's first part in front, as in
    `critic_loss`. Losses that have the same first part are told apart by all their parts.

    Args:
        trained: For each loss, the names of the parts that it trains.
        reported: For each loss, the names of its metrics.
    """
    if len(trained) == 1:
        return [{name: name for name in reported[0]}]
    first_parts = collections.Counter(names[0] for names in trained)
    prefixes = [names[0] if first_parts[names[0]] == 1 else "_".join(names) for names in trained]
    uses = collections.Counter(name for names in reported for name in names)
    for prefix, names in zip(prefixes, reported, strict=True):
        uses.update(f"{prefix}_{name}" for name in names if uses[name] > 1)
    return [
        {name: f"{prefix}_{name}" if uses[name] > 1 else name for name in names}
        for prefix, names in zip(prefixes, reported, strict=True)
    ]
