"""The time limit that a user gives an environment."""

from acmekit.errors import UsageError


def check_time_limit(limit: object) -> None:
    """Refuses a `max_episode_steps` that is neither None nor a count which fits in 32 bits."""
    if limit is not None and (type(limit) is not int or not 1 <= limit < 2**31):
        raise UsageError(f"max_episode_steps is {limit!r:.80}.\nGive a whole number from 1 to 2**31 - 1, or None.")
