"""Hindsight experience replay (Andrychowicz et al., 2017): each step again, with a goal that was in fact met."""

import collections
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from acme.types import Transition

from acmekit import protocols, replay, specs
from acmekit.adders.history import Choice
from acmekit.adders.n_step import NStepAdder, accumulate
from acmekit.errors import UsageError
from acmekit.specs import ACHIEVED_GOAL, DESIRED_GOAL
from acmekit.types import BatchStep, Nest, row, stack

STRATEGIES = ("future", "final", "episode")
# A long episode is relabelled in pieces, so that one which never ends is still learned from. They grow with the run,
# so that the copies which have yet to be written stay a small part of it, however many environments there are.
_FEWEST_STEPS = 50
_MOST_STEPS = 1_000
_GROWTH = 0.25


class _Episode(NamedTuple):
    """An episode so far. It has one observation more than it has steps."""

    observations: list[Nest]
    choices: list[Choice]
    infos: list[Mapping[str, Any]]


class _Windows(NamedTuple):
    """Runs of up to n steps of an episode. `rewards` and `discounts` are `[window, n]`, and count up to `length`."""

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
        """Starts an episode where `first` is true, after writing an abandoned one."""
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
        """Records one step of each environment, and writes the real transitions and the copies that it completes."""
        super().add_batch(action, step, extras)
        given = step.observation, Choice(action, step.reward, step.discount, extras)
        for index in np.flatnonzero(step.valid).tolist():
            episode = self._episodes[index]
            observation, choice = _copied_row(given, index)
            episode.observations.append(observation)
            episode.choices.append(choice)
            episode.infos.append(self._goals[index].latest_info(bool(step.last[index])))
            most_steps = min(max(_GROWTH * self._relabelled_steps[index], _FEWEST_STEPS), _MOST_STEPS)
            if step.last[index]:
                self._write_copies(index)
            elif len(episode.choices) >= most_steps:
                self._write_copies(index)
                self._episodes[index] = _Episode([observation], [], [])

    def reset(self) -> None:
        """Writes the unfinished episodes, as if a time limit had ended them, and flushes the client."""
        for index in list(self._episodes):
            self._write_copies(index)
        super().reset()

    def _write_copies(self, index: int) -> None:
        episode = self._episodes.pop(index, None)
        if episode is None or not episode.choices:
            return
        self.write_held()  # The real transitions come first, whether or not they are written in chunks.
        observations, choices = stack(episode.observations), stack(list(episode.choices))
        steps = len(episode.choices)
        self._relabelled_steps[index] += steps
        start = np.arange(steps).repeat(self._new_goals)
        goal_rows = self._goal_rows(start, steps)
        windows = self._relabelled(self._goals[index], observations, choices, episode.infos, start, goal_rows)
        copies = self._transitions(observations, choices, windows)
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
        choices: Choice,
        infos: Sequence[Mapping[str, Any]],
        start: np.ndarray,
        goal_rows: np.ndarray,
    ) -> _Windows:
        seen = specs.without_masks(observations)
        achieved, desired = _rows(goal.decode(seen[ACHIEVED_GOAL])), _rows(goal.decode(seen[DESIRED_GOAL]))
        # A termination that the real goal caused does not happen under another. Any other, such as a crash, does.
        own_discounts = choices.discount.copy()
        for step, info in enumerate(infos):
            terminated = bool(choices.discount[step] == 0)
            if goal.explains(achieved[step + 1], desired[step], info, float(choices.reward[step]), terminated):
                own_discounts[step] = 1

        length = np.zeros(len(start), int)
        rewards, discounts = np.zeros((2, len(start), self._n))
        for window, (first, goal_row) in enumerate(zip(start.tolist(), goal_rows.tolist(), strict=True)):
            for place, step in enumerate(range(first, min(first + self._n, len(infos)))):
                outcome = achieved[step + 1], achieved[goal_row], infos[step]
                reward = goal.reward(*outcome)
                rewards[window, place] = reward
                length[window] += 1
                if goal.terminates(*outcome, reward):
                    break
                discounts[window, place] = own_discounts[step]
        return _Windows(start, length, rewards, discounts)

    def _transitions(self, observations: Nest, choices: Choice, windows: _Windows) -> Transition:
        rewards = self._clipped(windows.rewards)
        reward, discount = accumulate(rewards, windows.discounts, windows.length - 1, self._gamma)
        observation, action, extras = row((observations, choices.action, choices.extras), windows.start)
        next_observation = row(observations, windows.start + windows.length)
        return Transition(
            observation, action, reward.astype(np.float32), discount.astype(np.float32), next_observation, extras
        )


def _rows(nest: Nest) -> list[Nest]:
    leaves, structure = jax.tree.flatten(nest)
    return [structure.unflatten(one_row) for one_row in zip(*leaves, strict=True)]


def _copied_row(nest: Nest, index: int) -> Nest:
    return jax.tree.map(lambda leaf: np.array(leaf[index]), nest)
