"""N-step transitions."""

import numpy as np
from acme.types import Transition

from acmekit import replay
from acmekit.adders.base import WindowAdder
from acmekit.adders.history import Events, History
from acmekit.errors import UsageError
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

    def __init__(
        self,
        client: replay.ReplayClient,
        n_step: int = 1,
        discount: float = 0.99,
        table: str = "priority_table",
        max_abs_reward: float | None = None,
    ) -> None:
        if n_step < 1:
            raise UsageError(f"n_step must be at least 1, but it is {n_step}.")
        super().__init__(client, table, span=n_step + 1)
        self._n = n_step
        self._gamma = discount
        self._max_abs_reward = max_abs_reward

    @classmethod
    def signature(cls, environment_spec: EnvironmentSpec, extras_spec: Nest = ()) -> Nest:
        """The signature of a table that holds this adder's transitions."""
        observation, action, reward, discount = environment_spec
        return replay.signature(Transition(observation, action, reward, discount, observation, extras_spec))

    def _most_items(self, history: History) -> int:
        return history.steps + (self._n - 1) * history.boundaries

    def _write_items(self, history: History, events: Events) -> None:
        environments, start, end = self._closed_windows(events)
        if not len(environments) or history.choices is None:
            return
        action, reward, discount, extras = history.choices.get(environments, start)
        if self._n == 1:
            reward = self._clipped(reward)
        else:
            rows = start[:, None] + np.arange(self._n)
            places = history.choices.places(environments[:, None], rows)
            every = history.choices.rings
            rewards = self._clipped(every.reward[places])
            reward, discount = accumulate(rewards, every.discount[places], end - start - 1, self._gamma)
        self.write(
            Transition(
                observation=history.observations.get(environments, start),
                action=action,
                reward=reward.astype(np.float32, copy=False),
                discount=discount.astype(np.float32, copy=False),
                next_observation=history.observations.get(environments, end),
                extras=extras,
            )
        )

    def _closed_windows(self, events: Events) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The environment, first row and last row of each window that the events close, oldest first."""
        spans = events.end - events.start
        if not count_true(events.is_boundary):  # Then each is a step, which closes at most the window of n steps.
            is_closing = spans >= self._n
            end = events.end[is_closing]
            return events.environment[is_closing], end - self._n, end
        # A step has just opened a window. Where an episode is abandoned, that of n steps was closed before.
        most_open = np.where(events.is_step, self._n, self._n - 1)
        open_windows = np.minimum(spans, most_open)
        # A boundary closes all of an environment's windows. Elsewhere the oldest closes once it spans n steps.
        closing = np.where(events.is_boundary, open_windows, open_windows == self._n)
        event, nth = (np.arange(self._n) < closing[:, None]).nonzero()
        end = events.end[event]
        return events.environment[event], end - open_windows[event] + nth, end

    def _clipped(self, reward: np.ndarray) -> np.ndarray:
        return reward if self._max_abs_reward is None else reward.clip(-self._max_abs_reward, self._max_abs_reward)


def accumulate(
    rewards: np.ndarray, discounts: np.ndarray, last: np.ndarray, gamma: float
) -> tuple[np.ndarray, np.ndarray]:
    """Each window's discounted reward and its discount, from `[window, n, ...]` arrays that count up to `last`.

    A reward may have more axes than its discount, which then holds for each of its elements.
    """
    weights = np.ones(discounts.shape)
    weights[:, 1:] = (gamma * discounts[:, :-1].astype(float)).cumprod(1)
    reward_axes = tuple(range(discounts.ndim, rewards.ndim))
    returns = (np.expand_dims(weights, reward_axes) * rewards).cumsum(1)
    at_last = np.arange(len(last)), last
    return returns[at_last], (weights * discounts)[at_last]
