"""The learner as pure functions over explicit state, which a host or a compiled loop can drive."""

import collections
import functools
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from acmekit import items
from acmekit.compiling import call_once, is_jit_off
from acmekit.errors import UsageError
from acmekit.learners import convolutions, jaxprs, matmuls, precision
from acmekit.learners.hooks import HookRunner, Hooks, joined_parts
from acmekit.learners.parts import Losses, Minibatcher, Minibatches, Part, loss_groups
from acmekit.learners.update import LearnerState, LossReport, apply_losses, is_due
from acmekit.networks.state import with_observation_statistics_of, without_state
from acmekit.normalisers import observation_updates, rewards
from acmekit.types import REWARD_STATISTICS, Batch, Nest, Parameters

_OBSERVING_PERIOD = 32  # Updates between samples of the observations, which are sorted and so cost more than rewards.
_REWARDS_FORGOTTEN_PER_UPDATE = 1 / 3200  # The observations' statistics forget as fast.
_REWARDS_FORGOTTEN_PER_ROLLOUT = 0.01


class StepOutput(NamedTuple):
    """What a step reports. A loss with a `period` is skipped in some updates, whose entries then mean nothing."""

    metrics: dict[str, jax.Array]
    """Each metric in each update, `[update]`."""
    is_measured: dict[str, jax.Array]
    """For each metric of a loss with a period: whether that loss was applied, `[update]`."""
    priorities: jax.Array | None
    """The items' new priorities, `[update, batch]`, or None if no loss gives any."""
    has_priorities: jax.Array | None
    """Whether each update gave priorities, `[update]`, or None if all did."""


def stacked_metrics(output: StepOutput, names: Sequence[str]) -> tuple[jax.Array, jax.Array]:
    """The values of these metrics, and whether each was measured. Both are `[update, metric]`."""
    values = jnp.stack([output.metrics[name] for name in names], axis=1)
    always = np.ones(len(values), bool)
    return values, jnp.stack([output.is_measured.get(name, always) for name in names], axis=1)


class LearnerCore:
    """Trains named parts on their losses. `init`, `step` and `policy` are pure, so they work under `jit` and `vmap`.

    Args:
        random_key: The source of the keys that the losses are given.
        parts: The weights to hold, by name.
        losses: One loss for all parts, or losses by the part or parts that each trains.
        batch_size: The items in each gradient update.
        minibatches: Makes the batches of each super-batch, in place of cutting it up. No priorities are then given.
        normalise_observations: Whether to update the statistics of `networks.normalised`, which is off without them.
            Those in the hooks' parts are updated either way.
        mixed_precision: Whether the matmuls of weights and data, and their gradients, read bfloat16 numbers.
        hooks: What changes the items, the rewards and the weights, with any parts and losses that this takes.
        n_step: The most steps in a transition, which hooks are told of.
        discount: The γ with which a transition's rewards were summed.

    Attributes:
        tables: The tables of fixed data that the hooks read.
        hook_parts: The names of the hooks' parts.
    """

    def __init__(
        self,
        random_key: jax.Array,
        parts: Mapping[str, Part],
        losses: Losses,
        batch_size: int,
        *,
        minibatches: Minibatcher | None = None,
        normalise_observations: bool = True,
        mixed_precision: bool = False,
        hooks: Sequence[Hooks] = (),
        n_step: int = 1,
        discount: float = 1.0,
    ) -> None:
        self.batch_size = batch_size
        self.minibatches = minibatches
        self.mixed_precision = mixed_precision
        self._key = _as_raw_key(random_key)

        self._parts = dict(parts)
        self._reward_normaliser = next(filter(None, (part.reward_normaliser for part in parts.values())), None)
        if self._reward_normaliser:
            self._parts[REWARD_STATISTICS] = Part(self._reward_normaliser.initial_statistics(), acts=True)
        self._groups = loss_groups(self._parts, losses)
        self._hooks = HookRunner(hooks, batch_size, n_step, discount)
        self.tables = self._hooks.tables
        self.hook_parts = set(self._hooks.parts)
        self._parts = joined_parts(self._parts, self._hooks.parts)
        self._observing_parts = set(self._parts) if normalise_observations else self.hook_parts
        self.longest_period = max(part.period for part in self._parts.values())
        """The updates within which every part is trained."""

        self._edits: list[jaxprs.Edit] = []
        if mixed_precision:
            self._groups = [group._replace(loss=precision.marked(group.loss)) for group in self._groups]
            self._edits.append(precision.round_marked)
        if jax.default_backend() == "cpu":
            self._edits += [convolutions.fast_on_cpu, matmuls.fast_on_cpu]

    def init(self) -> LearnerState:
        """The state before the first update, in which each target equals its part's weights."""
        parts = self._parts
        parameters = Parameters(
            online={name: part.params for name, part in parts.items() if part.optimizer},
            target={name: part.params for name, part in parts.items() if part.target_period},
            statistics={name: part.params for name, part in parts.items() if not part.optimizer},
            updates=np.zeros((), np.uint32),  # type: ignore[arg-type]
        )

        optimizers = {name: part.optimizer for name, part in parts.items() if part.optimizer}

        def init_optimizers(online: dict[str, Nest]) -> dict[str, Nest]:
            return {name: optimizer.init(without_state(online[name])) for name, optimizer in optimizers.items()}

        return LearnerState(parameters, call_once(init_optimizers, parameters.online), self._key)

    def policy(self, state: LearnerState) -> dict[str, Nest]:
        """The weights that actors are sent: the parts that act, by name."""
        weights = state.parameters.online | state.parameters.statistics
        return {name: weights[name] for name, part in self._parts.items() if part.acts}

    def step(self, state: LearnerState, super_batch: Batch, *samples: Nest) -> tuple[LearnerState, StepOutput]:
        """Makes a gradient update for each batch in a super-batch.

        Args:
            state: The state before the updates.
            super_batch: The items of all the updates on one flat axis, `[updates × batch, ...]`. A learner on several
                devices gives them already `split`, as they must be before they are sharded.
            *samples: Items of each of `tables`, `[item, ...]`, from which each update draws a batch.

        Returns:
            The new state, and the metrics and priorities.
        """
        if self.minibatches:
            learn = functools.partial(self._learn_from_minibatches, self.minibatches)
            return self._run(learn, state, super_batch, samples)
        is_split = super_batch.probability.ndim == 2
        return self._run(self._learn_from_batches, state, super_batch if is_split else self.split(super_batch), samples)

    def measure(self, state: LearnerState, super_batch: Batch) -> dict[str, jax.Array]:
        """The agent's losses and their metrics on each batch of a super-batch, `[batch]`, without any update."""

        def on_batch(state: LearnerState, batch: Batch) -> list[dict[str, jax.Array]]:
            batch, _ = self._hooks.change_batch(state, batch)
            _, batch = self._normalise_rewards(state.parameters, batch, _REWARDS_FORGOTTEN_PER_UPDATE)
            outputs = [group.loss(state.parameters, batch, state.key) for group in self._groups]
            metrics = [{"loss": output.loss, **output.metrics} for output in outputs]
            return jax.tree.map(lambda values: jnp.mean(values, dtype=jnp.float32), metrics)

        def on_batches(state: LearnerState, batches: Batch) -> dict[str, jax.Array]:
            reports = jax.lax.map(functools.partial(on_batch, state), batches)
            names = _logged_names([group.names for group in self._groups], reports)
            return {logged[name]: each[name] for each, logged in zip(reports, names, strict=True) for name in each}

        return self._run(on_batches, state, self.split(super_batch))

    def split(self, super_batch: Batch) -> Batch:
        """A super-batch as `[update, batch, ...]`. One that is smaller than `batch_size` makes one update."""
        size = len(super_batch.probability)
        if size <= self.batch_size:  # It may then also hold an array with no axis of items.
            return jax.tree.map(lambda leaf: leaf[None], super_batch)
        if size % self.batch_size:
            raise UsageError(
                f"a dataset element holds {size:,} items, which is no multiple of batch_size ({self.batch_size:,})."
                "\nMake make_dataset_iterator yield batch_size × num_sgd_steps_per_step items at a time."
            )
        return jax.tree.map(lambda leaf: leaf.reshape(size // self.batch_size, -1, *leaf.shape[1:]), super_batch)

    def reset_reward_statistics(self, state: LearnerState) -> LearnerState:
        """The state, with the unit of its rewards to be measured afresh. This one takes no tracers."""
        if self._reward_normaliser is None:
            return state
        unit = float(rewards.unit_of(state.parameters.statistics[REWARD_STATISTICS]))
        fresh = {REWARD_STATISTICS: self._reward_normaliser.initial_statistics(unit)}
        return state._replace(parameters=_with_statistics(state.parameters, fresh))

    def _run(self, learn: Callable[..., Nest], *arguments: Nest) -> Nest:
        """Calls `learn` with mixed precision and the CPU's fast forms, which are edits to its traced program."""
        if not is_jit_off():
            # The inner `jit` makes the jaxpr one equation, so that running the edited one traces nothing again.
            return jaxprs.edited(jax.jit(learn), self._edits)(*arguments)
        if self.mixed_precision:
            raise UsageError("mixed precision edits a traced program, so it needs jit.\nTurn one of the two off.")
        return learn(*arguments)  # Someone is debugging, and wants a loss to see real arrays.

    def _learn_from_batches(
        self, state: LearnerState, batches: Batch, samples: Sequence[Nest]
    ) -> tuple[LearnerState, StepOutput]:
        update = functools.partial(self._update, samples)
        if len(batches.probability) == 1:  # XLA optimises the body of a loop less well.
            state, reports = update(state, jax.tree.map(lambda leaf: leaf[0], batches))
            reports = jax.tree.map(lambda leaf: jnp.asarray(leaf)[None], reports)
        else:
            state, reports = jax.lax.scan(update, state, batches)
        return state, self._output(reports)

    def _update(
        self, samples: Sequence[Nest], state: LearnerState, batch: Batch
    ) -> tuple[LearnerState, list[LossReport]]:
        """One gradient update, before which the hooks change its batch and the normalisers take that in."""
        batch, steps = self._hooks.change_batch(state, batch)
        parameters, batch = self._normalise_rewards(state.parameters, batch, _REWARDS_FORGOTTEN_PER_UPDATE)
        if self._observing_parts:
            measure = functools.partial(observation_updates.measure, self._observing_weights(parameters), batch)
            observes = (parameters.updates < _OBSERVING_PERIOD) | is_due(parameters.updates, _OBSERVING_PERIOD)
            parameters = self._observe(parameters, measure, observes)
        groups = self._groups + self._hooks.loss_groups(steps, samples, is_rollout=False)
        state = state._replace(parameters=parameters)
        return apply_losses(self._parts, groups, state, batch, self._hooks.change_weights)

    def _learn_from_minibatches(
        self, minibatcher: Minibatcher, state: LearnerState, rollout: Batch, samples: Sequence[Nest]
    ) -> tuple[LearnerState, StepOutput]:
        """A gradient update on each minibatch. The hooks and the normalisers take the whole rollout, once.

        The statistics of observations move after the updates, so that those see the policy that acted. Only a run's
        first rollout moves them before too, as the networks would otherwise learn from inputs in raw units.
        """
        key, minibatch_key = jax.random.split(state.key)
        rollout, steps = self._hooks.change_batch(state, rollout)
        groups = self._groups + self._hooks.loss_groups(steps, samples, is_rollout=True)
        parameters, rollout = self._normalise_rewards(state.parameters, rollout, _REWARDS_FORGOTTEN_PER_ROLLOUT)
        if self._observing_parts:
            measurements = observation_updates.measure(self._observing_weights(parameters), rollout)
            parameters = self._observe(parameters, lambda: measurements, parameters.updates == 0)
        minibatches = minibatcher(parameters, rollout.data, minibatch_key)
        _check_minibatches(minibatches, parameters)
        parameters = _with_statistics(parameters, minibatches.statistics)

        def update(state: LearnerState, indices: jax.Array) -> tuple[LearnerState, list[LossReport]]:
            batch = Batch(jax.tree.map(lambda leaf: leaf[indices], minibatches.items), jnp.ones(len(indices)))
            state, reports = apply_losses(self._parts, groups, state, batch, self._hooks.change_weights)
            for name, value in minibatches.metrics.items():
                reports[0].metrics[name] = jnp.mean(value, dtype=jnp.float32)
            return state, [report._replace(priorities=None) for report in reports]

        state, reports = jax.lax.scan(update, LearnerState(parameters, state.optimizers, key), minibatches.rows)
        if self._observing_parts:
            state = state._replace(parameters=self._observe(state.parameters, lambda: measurements, True))
        return state, self._output(reports)

    def _observing_weights(self, parameters: Parameters) -> dict[str, Nest]:
        """The parts whose statistics of observations are updated, by name."""
        weights = parameters.online | parameters.statistics
        return {name: part for name, part in weights.items() if name in self._observing_parts}

    def _observe(
        self,
        parameters: Parameters,
        measure: Callable[[], dict[str, observation_updates.Measurement]],
        is_due: jax.Array | bool,
    ) -> Parameters:
        """The parameters with new statistics of observations, if that is due."""
        updated = observation_updates.updated(self._observing_weights(parameters), measure, is_due)
        weights = parameters.online | parameters.statistics | updated
        online = {name: weights[name] for name in parameters.online}
        statistics = {name: weights[name] for name in parameters.statistics}
        # A target with older statistics would see other inputs than the online network, and at first raw ones.
        target = {name: with_observation_statistics_of(weights[name], old) for name, old in parameters.target.items()}
        return Parameters(online, target, statistics, parameters.updates)

    def _normalise_rewards(self, parameters: Parameters, batch: Batch, forgetting: float) -> tuple[Parameters, Batch]:
        """The parameters with statistics that have taken in the batch's rewards, and the batch with those scaled."""
        normaliser = self._reward_normaliser
        if normaliser is None or not items.has_rewards(batch.data):
            return parameters, batch
        statistics = normaliser.updated(parameters.statistics[REWARD_STATISTICS], batch, forgetting)
        batch = batch._replace(data=normaliser.normalised(statistics, batch.data))
        return _with_statistics(parameters, {REWARD_STATISTICS: statistics}), batch

    def _output(self, reports: Sequence[LossReport]) -> StepOutput:
        """Joins the losses' reports, each `[update, ...]`. An item gets the last priority that any loss gave it."""
        own, hooks = reports[: len(self._groups)], reports[len(self._groups) :]
        names = _logged_names([group.names for group in self._groups], [report.metrics for report in own])
        for prefix, report in zip(self._hooks.prefixes, hooks, strict=True):  # The agent's names stay as they are.
            names.append({name: f"{prefix}_{name}" for name in report.metrics})
        metrics = {}
        is_measured = {}
        priorities = has_priorities = None
        for report, logged_name in zip(reports, names, strict=True):
            for name, values in report.metrics.items():
                metrics[logged_name[name]] = values
                if report.is_applied is not None:
                    is_measured[logged_name[name]] = report.is_applied
            if report.priorities is None:
                continue
            given = report.priorities.reshape(len(report.priorities), -1)
            if priorities is None or report.is_applied is None:
                priorities, has_priorities = given, report.is_applied
            else:
                priorities = jnp.where(report.is_applied[:, None], given, priorities)
                if has_priorities is not None:
                    has_priorities |= report.is_applied
        return StepOutput(metrics, is_measured, priorities, has_priorities)


def _as_raw_key(key: jax.Array) -> jax.Array:
    """A key as `jax.random.PRNGKey` makes them. NumPy cannot hold the typed ones of `jax.random.key`."""
    if not jax.dtypes.issubdtype(key.dtype, jax.dtypes.prng_key):
        return key
    if key.dtype == jax.random.key(0).dtype:
        return jax.random.key_data(key)
    return jax.random.PRNGKey(jax.random.bits(key))  # It belongs to another generator than the default one.


def _with_statistics(parameters: Parameters, statistics: Mapping[str, Nest]) -> Parameters:
    return parameters._replace(statistics={**parameters.statistics, **statistics})


def _check_minibatches(minibatches: Minibatches, parameters: Parameters) -> None:
    if not isinstance(minibatches, Minibatches) or jnp.ndim(minibatches.rows) != 2 or not minibatches.rows.size:
        raise UsageError("the function from make_minibatcher must return Minibatches whose rows are [update, batch].")
    if unknown := minibatches.statistics.keys() - parameters.statistics.keys():
        raise UsageError(f"make_minibatcher gives the statistics {sorted(unknown)}, which make_parts has no Part for.")


def _logged_names(trained: Sequence[tuple[str, ...]], reported: Sequence[Collection[str]]) -> list[dict[str, str]]:
    """For each loss, the name under which each of its metrics is logged.

    A name that several losses report gets the loss's first part in front, as in `critic_loss`. Losses that have the
    same first part are told apart by all their parts.

    Args:
        trained: For each loss, the names of the parts that it trains.
        reported: For each loss, the names of its metrics.
    """
    first_parts = collections.Counter(parts[0] for parts in trained)
    prefixes = [parts[0] if first_parts[parts[0]] == 1 else "_".join(parts) for parts in trained]
    uses = collections.Counter(name for names in reported for name in names)
    for prefix, names in zip(prefixes, reported, strict=True):  # A prefixed name may clash with one that a loss chose.
        uses.update(f"{prefix}_{name}" for name in names if uses[name] > 1)
    return [
        {name: f"{prefix}_{name}" if uses[name] > 1 else name for name in names}
        for prefix, names in zip(prefixes, reported, strict=True)
    ]
