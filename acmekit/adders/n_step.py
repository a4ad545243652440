"""N-step transitions."""

import jax
import numpy as np
from acme.types import Transition

from acmekit import replay
from acmekit.adders.base import BatchAdder, Rows, require_started
from acmekit.errors import UsageError
from acmekit.specs import EnvironmentSpec
from acmekit.types import BatchStep, Nest


class NStepAdder(BatchAdder):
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
        super().__init__(client, table)
        self._n = n_step
        self._gamma = discount
        self._max_abs_reward = max_abs_reward
        self._running = np.zeros(0, bool)

    @classmethod
    def signature(cls, environment_spec: EnvironmentSpec, extras_spec: Nest = ()) -> Nest:
        """The signature of a table that holds this adder's transitions."""
        observation, action, reward, discount = environment_spec
        return replay.signature(Transition(observation, action, reward, discount, observation, extras_spec))

    def add_first_batch(self, observation: Nest, first: np.ndarray) -> None:
        """Starts an episode where `first` is true, after writing what is left of an abandoned one."""
        if len(first) != len(self._running):
            self.reset()
            # Each environment has a ring of n + 1 slots. Its open windows start in the `_open` slots before `_now`.
            self._observations = Rows("observation", observation, self._n + 1)
            self._choices: Rows | None = None
            self._now = np.zeros(len(first), int)
            self._open = np.zeros(len(first), int)
            self._running = np.zeros(len(first), bool)
        environments = np.flatnonzero(first)
        self._close_windows(np.where(first, self._open, 0))
        self._observations.put(environments, self._now[environments], observation)
        self._running |= first

    def add_batch(self, action: Nest, step: BatchStep, extras: Nest = ()) -> None:
        """Records one step of each environment, and writes the transitions that it completes."""
        environments = step.valid.nonzero()[0]
        require_started(len(self._running) == len(step.valid) and self._running[environments].all())
        if self._n == 1:
            self._add_single_steps(environments, action, step, extras)
            return
        if self._choices is None:
            self._choices = Rows("action and extras", (action, extras), self._n + 1)
            self._returns = np.zeros((len(step.valid), self._n + 1, *step.reward.shape[1:]))
            self._weights = np.zeros_like(self._returns)
        now = self._now[environments]
        self._choices.put(environments, now, (action, extras))
        self._accumulate(environments, now, step)
        now = (now + 1) % (self._n + 1)
        self._now[environments] = now
        self._observations.put(environments, now, step.observation)
        self._open += step.valid
        self._running &= ~step.last
        # A boundary closes all of an environment's windows. Elsewhere the oldest closes once it spans n steps.
        self._close_windows(np.where(self._boundaries(step), self._open, self._open == self._n))

    def _add_single_steps(self, environments: np.ndarray, action: Nest, step: BatchStep, extras: Nest) -> None:
        """The common case, in a third of the time: no window stays open."""
        reward = self._clipped(step.reward)
        rest = action, reward.astype(np.float32), step.discount.astype(np.float32), step.observation, extras
        leaves, structure = jax.tree_util.tree_flatten(rest)
        before = self._observations.get(environments, 0)
        self._observations.put(environments, 0, step.observation)
        self._running &= ~step.last
        if len(environments):
            valid_rows = [np.asarray(leaf)[environments] for leaf in leaves]
            self.write(Transition(before, *structure.unflatten(valid_rows)))

    def _accumulate(self, environments: np.ndarray, now: np.ndarray, step: BatchStep) -> None:
        """Opens a window at `now`, and adds this step's discounted reward to every window."""
        reward = self._clipped(step.reward[environments, None])
        self._weights[environments] *= self._gamma
        self._weights[environments, now] = 1.0
        self._returns[environments, now] = 0.0
        self._returns[environments] += self._weights[environments] * reward
        self._weights[environments] *= step.discount[environments, None]

    def _clipped(self, reward: np.ndarray) -> np.ndarray:
        return reward if self._max_abs_reward is None else reward.clip(-self._max_abs_reward, self._max_abs_reward)

    def _boundaries(self, step: BatchStep) -> np.ndarray:
        """The environments in which no window may go past this step."""
        return step.last

    def _close_windows(self, counts: np.ndarray) -> None:
        """Writes each environment's oldest `counts` windows, which end at its latest observation."""
        environments, nth = (np.arange(self._n) < counts[:, None]).nonzero()
        if not len(environments) or self._choices is None:
            return
        now = self._now[environments]
        start = (now - self._open[environments] + nth) % (self._n + 1)
        self._open -= counts
        action, extras = self._choices.get(environments, start)
        self.write(
            Transition(
                observation=self._observations.get(environments, start),
                action=action,
                reward=self._returns[environments, start].astype(np.float32),
                discount=self._weights[environments, start].astype(np.float32),
                next_observation=self._observations.get(environments, now),
                extras=extras,
            )
        )

    def reset(self) -> None:
        """Writes the unfinished transitions, as if a time limit had ended every episode, and flushes the client."""
        if self._running.any():
            self._close_windows(self._open.copy())
            self._running[:] = False
        self.client.flush()
