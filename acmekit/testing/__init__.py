"""Tiny tasks with known best and random scores, for checking that an agent learns."""

from acmekit.testing.tasks import Corridor, Match, Reach, Recall
from acmekit.testing.team_tasks import Relay, TeamRecall

__all__ = ["Corridor", "Match", "Reach", "Recall", "Relay", "TeamRecall"]
