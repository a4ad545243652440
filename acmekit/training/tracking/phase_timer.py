"""Where the learner's process spends its time."""

import collections
import time

from acmekit.runs import status


class PhaseTimer:
    """Adds up the seconds in each phase. `runs.status` names the usual ones."""

    def __init__(self) -> None:
        self.phase = status.STARTING
        self._since = time.monotonic()
        self._seconds: dict[str, float] = collections.defaultdict(float)

    def enter(self, phase: str) -> None:
        """Ends the current phase and begins this one."""
        now = time.monotonic()
        self._seconds[self.phase] += now - self._since
        self.phase = phase
        self._since = now

    def seconds_spent(self) -> dict[str, float]:
        """The time in each phase so far."""
        self.enter(self.phase)
        return {phase: round(seconds, 2) for phase, seconds in self._seconds.items()}
