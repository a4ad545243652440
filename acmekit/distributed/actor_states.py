"""What the learner knows of the actors."""

import time
from typing import NamedTuple

from acmekit.distributed.messages import IDLE, ActorReport
from acmekit.runs.status import ActorStatus

_SILENT_SECONDS = 15.0
_FORGET_SECONDS = 600.0
_MOST_DESCRIBED = 16


class _Heard(NamedTuple):
    report: ActorReport
    at: float

    @property
    def age(self) -> float:
        """The seconds since the report came."""
        return time.monotonic() - self.at


class ActorStates:
    """The last report of each actor process. An actor that was restarted has had several processes."""

    def __init__(self, num_actors: int) -> None:
        self.expected = num_actors
        self._by_process: dict[str, _Heard] = {}

    def hear(self, report: ActorReport) -> None:
        """Takes in a report that has just come."""
        self._by_process[report.id] = _Heard(report, time.monotonic())

    def forget_the_departed(self) -> None:
        """Drops the processes that have been silent for ten minutes."""
        self._by_process = {key: heard for key, heard in self._by_process.items() if heard.age < _FORGET_SECONDS}

    def counted_steps(self) -> dict[str, int]:
        """The steps that each process has reported, by its id."""
        return {key: heard.report.steps for key, heard in self._by_process.items()}

    def _by_actor(self) -> dict[int, _Heard]:
        # A copy, since the watchdog's thread calls this too.
        return {heard.report.actor: heard for heard in list(self._by_process.values())}

    def indices(self) -> set[int]:
        """The actors that are expected, and any others that have reported."""
        return {*range(self.expected), *self._by_actor()}

    def idle_since(self, moment: float) -> set[int]:
        """The actors whose last report came after this `time.monotonic`, and said that they wait for a rollout."""
        reports = [heard.report for heard in self._by_process.values() if heard.at > moment]
        return {report.actor for report in reports if report.doing == IDLE}

    def statuses(self) -> dict[str, ActorStatus]:
        """The entries of status.json for the actors that have stepped."""
        statuses = {}
        for index, heard in sorted(self._by_actor().items()):
            report = heard.report
            if report.seconds:
                statuses[f"actor_{index}"] = ActorStatus(
                    state=report.doing if heard.age < _SILENT_SECONDS else "silent",
                    steps_per_second=round(report.steps / report.seconds, 1),
                    waiting_share=report.waiting_share,
                )
        return statuses

    def describe(self) -> list[str]:
        """What each of the first few actors was last doing, for a message about a stall."""
        latest = self._by_actor()
        phrases = []
        for index in sorted(self.indices())[:_MOST_DESCRIBED]:
            if heard := latest.get(index):
                phrases.append(f"actor {index} was {heard.report.doing} {heard.age:,.0f} s ago")
            else:
                phrases.append(f"actor {index} has not been heard from")
        return phrases
