"""Where the learner's process spends its time, and how fast the run has moved lately."""

import collections
import time

from acmekit.types import Counts

ACTING, LEARNING, WAITING, EVALUATING = "stepping its environments", "learning", "waiting for samples", "evaluating"
_WINDOW_SECONDS = 10.0


class Pace:
    def __init__(self) -> None:
        self.activity, self._since = "starting", time.monotonic()
        self._seconds: dict[str, float] = collections.defaultdict(float)
        self._recent: collections.deque[tuple[float, Counts]] = collections.deque()

    def turn_to(self, activity: str) -> None:
        now = time.monotonic()
        self._seconds[self.activity] += now - self._since
        self.activity, self._since = activity, now

    def status(self, counts: Counts) -> dict[str, object]:
        self.turn_to(self.activity)
        self._recent.append((self._since, counts))
        while len(self._recent) > 2 and self._since - self._recent[1][0] > _WINDOW_SECONDS:
            self._recent.popleft()
        then, earlier = self._recent[0]
        rates = [
            round((new - old) / max(self._since - then, 1e-9), 1) for new, old in zip(counts, earlier, strict=True)
        ]
        return {
            "doing": self.activity,
            "seconds_spent": {activity: round(seconds, 2) for activity, seconds in self._seconds.items()},
            "recent_steps_per_second": rates[0],
            "recent_updates_per_second": rates[1],
        }
