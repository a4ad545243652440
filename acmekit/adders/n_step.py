"""Adders of n-step transitions."""

import numpy as np
from acme.types import Transition

from acmekit import replay
from acmekit.adders.base import WindowAdder
from acmekit.adders.history import Events, History
from acmekit.items import TransitionKind, Windows
from acmekit.specs import EnvironmentSpec
from acmekit.types import Nest, count_true


class NStepAdder(WindowAdder):
    """An adder that writes one `Transition` for each step, spanning `n_step` steps or what is left of the episode.

    A transition of k steps holds their discounted reward, and as its discount γ^(k−1) times the environment's
    discounts: the learner applies the last γ.

    Args:
        client: The connection to replay.
        n_step: The most steps in a transition.
        discount: The discount γ.
        table: The name of the table to write to.
        max_abs_reward: Each reward is clipped to this before the sum.
    """

    item_kind: TransitionKind
    _is_joint = False

    def __init__(
        self,
        client: replay.ReplayClient,
        n_step: int = 1,
        discount: float = 0.99,
        table: str = "priority_table",
        max_abs_reward: float | None = None,
    ) -> None:
        super().__init__(client, table, TransitionKind(n_step, discount, max_abs_reward, self._is_joint))

    @classmethod
    def signature(cls, environment_spec: EnvironmentSpec, extras_spec: Nest = ()) -> Nest:
        """The signature of a table that holds this adder's transitions."""
        observation, action, reward, discount = environment_spec
        return replay.signature(Transition(observation, action, reward, discount, observation, extras_spec))

    def _most_items(self, history: History) -> int:
        return history.steps + (self.item_kind.n_step - 1) * history.boundaries

    def _completed_windows(self, history: History, events: Events) -> Windows | None:
        environments, first, last = self._completed_ranges(events)
        if not len(environments):
            return None
        return Windows(history.rows(environments, first), np.zeros(len(first), int), last - first)

    def _completed_ranges(self, events: Events) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The environment and the first and last position of each window that the events complete, oldest first."""
        n_step = self.item_kind.n_step
        episode_steps = events.end - events.start
        if not count_true(events.is_boundary):  # Then each event is a step, which completes at most one window.
            is_complete = episode_steps >= n_step
            end = events.end[is_complete]
            return events.environment[is_complete], end - n_step, end
        # A step has just opened a window. Where an episode is abandoned, that of n steps was completed before.
        most_open = np.where(events.is_step, n_step, n_step - 1)
        open_windows = np.minimum(episode_steps, most_open)
        # A boundary completes all of an environment's windows. Elsewhere the oldest is complete at n steps.
        completed = np.where(events.is_boundary, open_windows, open_windows == n_step)
        event, nth = (np.arange(n_step) < completed[:, None]).nonzero()
        end = events.end[event]
        return events.environment[event], end - open_windows[event] + nth, end


class JointNStepAdder(NStepAdder):
    """An n-step adder whose items hold every agent over the same steps, with a reward and a discount for each."""

    _is_joint = True
