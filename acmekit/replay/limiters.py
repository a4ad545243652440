"""The rate limiter that a config asks for."""

import logging
from typing import Any

from acmekit.errors import UsageError
from acmekit.replay.backend import table_module

_log = logging.getLogger(__name__)


def ratio_limiter(config: Any) -> Any:
    """`SampleToInsertRatio` from a config's replay fields, or `MinSize` when it sets no ratio."""
    limiters = table_module().rate_limiters
    ratio, min_size = config.samples_per_insert, config.min_replay_size
    if not ratio:
        return limiters.MinSize(min_size)

    centre = min_size * ratio
    buffer = getattr(config, "error_buffer", None)
    if buffer is None:
        buffer = centre * config.samples_per_insert_tolerance_rate
    is_pair = isinstance(buffer, tuple)
    low, high = buffer if is_pair else (centre - buffer, centre + buffer)
    if low > min(high, centre):
        raise UsageError(
            f"error_buffer gives the range {low:,g} to {high:,g}, but its first number may exceed neither the second "
            f"nor min_replay_size × samples_per_insert ({centre:,g}).\nChange --error-buffer."
        )

    # Room for one dataset element and one insert, and never less than Reverb itself demands.
    draw = config.batch_size * getattr(config, "num_sgd_steps_per_step", 1)
    needed = max(draw + ratio, 2 * max(1.0, ratio))
    if high - low < needed:
        _log.info(
            f"widening the rate limiter's range from {high - low:,g} to {needed:,g} samples, "
            f"so that {draw:,} can be drawn at once"
        )
        low = low if is_pair else centre - needed / 2
        high = low + needed * (1 + 1e-9)  # Rounding must not leave the range under Reverb's minimum.
    return limiters.SampleToInsertRatio(ratio, min_size, (low, high))
