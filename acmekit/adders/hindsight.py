"""Hindsight experience replay (Andrychowicz et al., 2017): each step again, with a goal that was in fact met."""

import collections
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from acme.types import Transition

from acmekit import protocols, replay, specs
from acmekit.adders.n_step import NStepAdder
from acmekit.errors import UsageError
from acmekit.items import Steps
from acmekit.specs import ACHIEVED_GOAL, DESIRED_GOAL
from acmekit.types import BatchStep, Nest, row, stack, unstack

STRATEGIES = ("future", "final", "episode")
# A long episode is relabelled in pieces, so that one which never ends is still learned from. They grow with the run,
# so that the copies which have yet to be written stay a small part of it, however many environments there are.
_FEWEST_STEPS = 50
_MOST_STEPS = 1_000
_GROWTH = 0.25


class _Episode(NamedTuple):
    """An episode so far. It has one observation more than it has steps."""

    observations: list[Nest]
    outcomes: list[Steps]
    """Each step without its observation."""
    infos: list[Mapping[str, Any]]


class _Relabelled(NamedTuple):
    """Windows under new goals. `rewards` and `discounts` are `[window, n_step]`, and count up to `length`."""

    start: np.ndarray
    length: np.ndarray
    rewards: np.ndarray
    discounts: np.ndarray


def copies_per_step(strategy: str, goals: int) -> int:
    """The items that a `HindsightAdder` writes for each step, the real one among them."""
    return 2 if strategy == "final" else 1 + goals


class HindsightAdder(NStepAdder):
    """An `NStepAdder` that also writes copies of an episode's transitions with other goals, when the episode ends.

    Each of a copy's rewards is computed for its new goal, and it stops at the first step that terminates under that.

    Args:
        client: The connection to replay.
        n_step: The most steps in a transition.
        discount: The discount γ.
        table: The name of the table to write to.
        max_abs_reward: Each reward is clipped to this before the sum.
        strategy: Where new goals come from: what was achieved at the step or a later one ("future"), at the last
            ("final"), or at any ("episode").
        goals: The new goals for each step. With "final" there is one.
    """

    def __init__(
        self,
        client: replay.ReplayClient,
        n_step: int = 1,
        discount: float = 0.99,
        table: str = "priority_table",
        max_abs_reward: float | None = None,
        *,
        strategy: str = "future",
        goals: int = 4,
    ) -> None:
        if strategy not in STRATEGIES or min(n_step, goals) < 1:
            raise UsageError(f"strategy must be one of {', '.join(STRATEGIES)}, and n_step and goals at least 1.")
        super().__init__(client, n_step, discount, table, max_abs_reward)
        self._strategy = strategy
        self._new_goals = copies_per_step(strategy, goals) - 1
        self._goals: Sequence[protocols.Goal] = ()
        self._random = np.random.default_rng(0)
        self._episodes: dict[int, _Episode] = {}
        self._relabelled_steps: collections.Counter[int] = collections.Counter()
        """The steps of each environment that have had their copies."""

    def set_goals(self, goals: Sequence[protocols.Goal], seed: int) -> None:
        """Takes the goal of each environment, and the seed for its choice of new ones."""
        self._goals = goals
        self._random = np.random.default_rng(seed)

    def add_first_batch(self, observation: Nest, first: np.ndarray) -> None:
        if len(self._goals) < len(first):
            raise UsageError(
                "a HindsightAdder was not given its environments' goals.\n"
                "Set uses_goals = True on its builder, or call its set_goals."
            )
        super().add_first_batch(observation, first)
        for index in np.flatnonzero(first).tolist():
            self._write_copies(index)
            self._episodes[index] = _Episode([_copied_row(observation, index)], [], [])

    def add_batch(self, action: Nest, step: BatchStep, extras: Nest = ()) -> None:
        super().add_batch(action, step, extras)
        given = step.observation, Steps((), action, step.reward, step.discount, extras)
        for index in np.flatnonzero(step.valid).tolist():
            episode = self._episodes[index]
            observation, outcome = _copied_row(given, index)
            episode.observations.append(observation)
            episode.outcomes.append(outcome)
            episode.infos.append(self._goals[index].latest_info(bool(step.last[index])))
            most_steps = min(max(_GROWTH * self._relabelled_steps[index], _FEWEST_STEPS), _MOST_STEPS)
            if step.last[index]:
                self._write_copies(index)
            elif len(episode.outcomes) >= most_steps:
                self._write_copies(index)
                self._episodes[index] = _Episode([observation], [], [])

    def reset(self) -> None:
        for index in list(self._episodes):
            self._write_copies(index)
        super().reset()

    def _write_copies(self, index: int) -> None:
        episode = self._episodes.pop(index, None)
        if episode is None or not episode.outcomes:
            return
        self.write_held()  # The real transitions come first, whether or not they are written in chunks.
        observations, outcomes = stack(episode.observations), stack(episode.outcomes)
        steps = len(episode.outcomes)
        self._relabelled_steps[index] += steps
        start = np.arange(steps).repeat(self._new_goals)
        goal_rows = self._goal_rows(start, steps)
        windows = self._relabelled(self._goals[index], observations, outcomes, episode.infos, start, goal_rows)
        copies = self._transitions(observations, outcomes, windows)
        new_goals = row(specs.without_masks(observations)[ACHIEVED_GOAL], goal_rows)
        for observation in (copies.observation, copies.next_observation):
            jax.tree.map(np.copyto, specs.without_masks(observation)[DESIRED_GOAL], new_goals)
        self.write(copies)

    def _goal_rows(self, start: np.ndarray, steps: int) -> np.ndarray:
        """For windows that start at these steps, the observations whose achieved goals become their goals."""
        if self._strategy == "final":
            return np.full(len(start), steps)
        earliest = start + 1 if self._strategy == "future" else np.ones_like(start)
        return self._random.integers(earliest, steps + 1)

    def _relabelled(
        self,
        goal: protocols.Goal,
        observations: Nest,
        outcomes: Steps,
        infos: Sequence[Mapping[str, Any]],
        start: np.ndarray,
        goal_rows: np.ndarray,
    ) -> _Relabelled:
        seen = specs.without_masks(observations)
        achieved = unstack(goal.decode(seen[ACHIEVED_GOAL]))
        desired = unstack(goal.decode(seen[DESIRED_GOAL]))
        # A termination that the real goal caused does not happen under another. Any other, such as a crash, does.
        own_discounts = outcomes.discount.copy()
        for step, info in enumerate(infos):
            terminated = bool(outcomes.discount[step] == 0)
            if goal.explains(achieved[step + 1], desired[step], info, float(outcomes.reward[step]), terminated):
                own_discounts[step] = 1

        n_step = self.item_kind.n_step
        length = np.zeros(len(start), int)
        rewards, discounts = np.zeros((2, len(start), n_step))
        for window, (first, goal_row) in enumerate(zip(start.tolist(), goal_rows.tolist(), strict=True)):
            for time, step in enumerate(range(first, min(first + n_step, len(infos)))):
                arguments = achieved[step + 1], achieved[goal_row], infos[step]
                reward = goal.reward(*arguments)
                rewards[window, time] = reward
                length[window] += 1
                if goal.terminates(*arguments, reward):
                    break
                discounts[window, time] = own_discounts[step]
        return _Relabelled(start, length, rewards, discounts)

    def _transitions(self, observations: Nest, outcomes: Steps, windows: _Relabelled) -> Transition:
        reward, discount = self.item_kind.returns(windows.rewards, windows.discounts, windows.length)
        observation, action, extras = row((observations, outcomes.action, outcomes.extras), windows.start)
        next_observation = row(observations, windows.start + windows.length)
        return Transition(observation, action, reward, discount, next_observation, extras)


def _copied_row(pytree: Nest, index: int) -> Nest:
    return jax.tree.map(lambda leaf: np.array(leaf[index]), pytree)
