"""The training loop as pure functions.

An *iteration* scans a fixed number of steps, writes their items, and makes the updates that are then due. A *chunk* is
as many iterations as the host asks for. All that changes is in the state, so results do not depend on the chunks.
"""

import dataclasses
import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from acmekit import specs
from acmekit.adders.pure import AdderState, cut_into_unrolls, make_pure_adder
from acmekit.envs.pure import PureBatch
from acmekit.learners.core import StepOutput, stacked_metrics
from acmekit.learners.update import LearnerState
from acmekit.replay import device
from acmekit.replay.spec import TableInfo, signatures
from acmekit.training.compiled import faults
from acmekit.training.compiled.acting import ActorState, PureActor
from acmekit.training.compiled.algorithm import Algorithm
from acmekit.types import Batch, Nest, Unroll, zeros_like_rows

_MOST_STEPS_IN_A_CHUNK = 2**18
_MOST_ITERATIONS_IN_A_CHUNK = 2**13

_Acted = tuple[ActorState, Unroll, dict[str, jax.Array]]
"""The actor after a scan, and the scan's steps and their info."""


class ReplayState(NamedTuple):
    """The table and its schedule. An on-policy agent learns from each rollout at once, and has None."""

    table: device.TableState
    schedule: device.ScheduleState


class LoopState(NamedTuple):
    """All of one seed's state but the learner's, which the host keeps apart so that it outlives a failed chunk."""

    actor: ActorState
    steps: Unroll
    """The latest scan's, `[time, environment, ...]`. As part of the state, their memory is used again and again."""
    adder: AdderState
    replay: ReplayState | None
    fixed: list[device.TableState]
    """The tables of fixed data. As constants of the program, large ones would be slow to compile."""
    key: jax.Array
    """Each iteration's keys follow from this and its number."""
    first_step: jax.Array
    """The run's environment steps when this launch began, as float32."""
    iterations: jax.Array
    """The iterations since then."""


class Learned(NamedTuple):
    """Totals over some super-batches."""

    super_batches: jax.Array
    metric_sums: jax.Array
    """`[metric]`, in the order of `Program.metric_names`."""
    metric_counts: jax.Array
    """The updates that measured each."""


class Report(NamedTuple):
    """What an iteration tells the host. A chunk gives `[iteration, ...]`."""

    reward: jax.Array
    """`[time, environment, ...]`"""
    last: jax.Array
    info: dict[str, jax.Array]
    fault: jax.Array
    """`[time]`: a code of `faults`."""
    inserts: jax.Array
    size: jax.Array
    """The items in the table afterwards."""
    learned: Learned


class Program:
    """One algorithm in `num_envs` copies of one environment, for any seed.

    Attributes:
        item_spec: The shape and dtype of each field that the adder writes.
        metric_names: The names of the learner's metrics.
        schedule: When the learner takes a super-batch, and how many updates it makes on one.
        table: The table.
        steps_per_iteration: The environment steps, over all copies.
        max_iterations: The most that one chunk can report.
    """

    def __init__(
        self, algorithm: Algorithm, environments: PureBatch, spec: specs.EnvironmentSpec, num_envs: int
    ) -> None:
        self._algorithm = algorithm
        self._spec = spec
        self._core = algorithm.learner.core
        self._num_envs = num_envs
        self._adder = make_pure_adder(algorithm.item_kind, num_envs)
        # Under `jit`, each is traced only once, for the shapes here and for the loop.
        actor = PureActor(algorithm.policy, environments, spec, num_envs)
        self._init_actor = jax.jit(actor.init)
        self._step_actor = jax.jit(actor.step)
        self._step_learner = jax.jit(self._core.step)

        learner, key, count = algorithm.learner.save(), jax.eval_shape(jax.random.PRNGKey, 0), np.float32(0)
        actor_state = jax.eval_shape(self._init_actor, key)
        self._info = actor_state.environments.info
        _, self._step = jax.eval_shape(self._step_actor, self._core.policy(learner), actor_state, key, count, count)
        self.item_spec = self._adder.item_spec(self._step)
        declared = algorithm.table
        if declared.signature is None:
            declared = dataclasses.replace(declared, signature=signatures.build(self.item_spec))
        algorithm.check_items(self.item_spec)

        size = algorithm.super_batch_size
        data = jax.tree.map(lambda field: jax.ShapeDtypeStruct((size, *field.shape), field.dtype), declared.signature)
        probability: Nest = np.ones(size, np.float32)
        samples = jax.eval_shape(self._sample_fixed, [each.state for each in algorithm.fixed_tables], key)
        _, output = jax.eval_shape(self._step_learner, learner, Batch(data, probability), *samples)
        self.metric_names = sorted(output.metrics)
        self.schedule = device.Schedule(declared, size, updates=len(output.metrics[self.metric_names[0]]))

        if algorithm.on_policy:
            self._scan_length = round(size / self._adder.items_per_step)
        else:
            steps_to_update = self.schedule.steps_per_super_batch(self._adder.items_per_step)
            self._scan_length = self._adder.scan_length(
                min(steps_to_update, declared.max_size / self._adder.items_per_step)
            )
        self.steps_per_iteration = self._scan_length * num_envs
        self.table = device.make_table(dataclasses.replace(declared, max_size=self._capacity(declared)))
        most_iterations = _MOST_STEPS_IN_A_CHUNK // self.steps_per_iteration
        self.max_iterations = int(np.clip(most_iterations, 1, _MOST_ITERATIONS_IN_A_CHUNK))

    def _capacity(self, table: TableInfo) -> int:
        """A table that is read once also holds the items that, on the host, wait in the dataset or for the limiter."""
        if not table.max_times_sampled:
            return table.max_size
        is_lossless = table.has_ratio and table.samples_per_insert >= 1
        waiting = self._adder.most_items(self._scan_length) if is_lossless else 0
        return max(table.max_size, table.min_size - 1 + self.schedule.super_batch_size) + waiting

    def init(
        self, seed: jax.Array, first_step: jax.Array, replay: ReplayState | None, fixed: list[device.TableState]
    ) -> LoopState:
        """The state in which a launch begins, at this step of its run and with these tables."""
        key, actor_key = jax.random.split(jax.random.PRNGKey(seed))
        actor, adder = self._init_actor(actor_key), self._adder.init(self._step)
        steps = zeros_like_rows(self._step, self._scan_length)
        return jax.tree.map(jnp.copy, LoopState(actor, steps, adder, replay, fixed, key, first_step, jnp.uint32(0)))

    def run_chunk(
        self, learner: LearnerState, state: LoopState, iterations: jax.Array, axis_name: str | None = None
    ) -> tuple[LearnerState, LoopState, Report]:
        """Runs up to `max_iterations` iterations, which fill the first rows of the report.

        Under `vmap`, give its `axis_name`, and leave `iterations` unmapped.
        """
        Carry = tuple[LearnerState, LoopState, Report]

        def keys_of(iteration: jax.Array) -> jax.Array:
            return jax.random.split(jax.random.fold_in(state.key, iteration), 1 + self._scan_length)

        # All at once, as in the loop each split would cost as much as a small network.
        keys = jax.vmap(keys_of)(state.iterations + np.arange(self.max_iterations, dtype=np.uint32))

        def iterate(number: jax.Array, carry: Carry) -> Carry:
            learner, state, reports = carry
            learner, state, report = self._iterate(learner, state, keys[number], axis_name)
            return learner, state, _with_row(reports, number, report)

        reward = jnp.zeros((self._scan_length, *self._step.reward.shape), jnp.float32)
        last = jnp.zeros((self._scan_length, self._num_envs), bool)
        fault, zero = jnp.zeros(self._scan_length, jnp.int8), jnp.int32(0)
        info = zeros_like_rows(self._info, self._scan_length)
        empty = Report(reward, last, info, fault, zero, zero, self._nothing_learned())
        return jax.lax.fori_loop(0, iterations, iterate, (learner, state, zeros_like_rows(empty, self.max_iterations)))

    def _iterate(
        self, learner: LearnerState, state: LoopState, keys: jax.Array, axis_name: str | None
    ) -> tuple[LearnerState, LoopState, Report]:
        sampling_key, acting_keys = keys[0], keys[1:]
        actor, steps, info = self._act(learner, state, acting_keys)
        if state.replay is None:
            adder, replay = state.adder, None
            inserts, size = jnp.int32(self.schedule.super_batch_size), jnp.int32(0)
            learner, learned = self._learn_from_rollout(learner, steps, self._sample_fixed(state.fixed, sampling_key))
        else:
            write = functools.partial(self._write, self._core.policy(learner))
            adder, (table, inserts) = self._adder.add(
                state.adder, steps, (state.replay.table, jnp.int32(0)), write, axis_name
            )
            schedule, due = self.schedule.advance(state.replay.schedule, self._scan_length, inserts, table.size)
            learner, table, learned = self._learn_from_table(learner, table, state.fixed, sampling_key, due)
            replay, size = ReplayState(table, schedule), table.size
        report = Report(steps.reward, steps.last, info, faults.find(steps, self._spec), inserts, size, learned)
        state = state._replace(actor=actor, steps=steps, adder=adder, replay=replay, iterations=state.iterations + 1)
        return learner, state, report

    def _act(self, learner: LearnerState, state: LoopState, keys: jax.Array) -> _Acted:
        params, updates = self._core.policy(learner), jnp.float32(learner.parameters.updates)
        steps_so_far = state.first_step + jnp.float32(state.iterations) * self.steps_per_iteration

        def take_step(time: jax.Array, carry: _Acted) -> _Acted:
            actor, steps, info = carry
            actor_steps = steps_so_far + jnp.float32(time) * self._num_envs
            actor, step = self._step_actor(params, actor, keys[time], actor_steps, updates)
            return actor, _with_row(steps, time, step), _with_row(info, time, actor.environments.info)

        info = zeros_like_rows(self._info, self._scan_length)
        return jax.lax.fori_loop(0, self._scan_length, take_step, (state.actor, state.steps, info))

    def _write(
        self, params: Nest, written: tuple[device.TableState, jax.Array], items: Nest, start: jax.Array, stop: jax.Array
    ) -> tuple[device.TableState, jax.Array]:
        """Inserts an adder's items into a table, and counts them."""
        table, inserts = written
        first_priorities = self._algorithm.policy.priorities
        priorities = first_priorities(params, items) if first_priorities else None
        return self.table.insert(table, items, start, stop, priorities), inserts + stop - start

    def _sample_fixed(self, states: list[device.TableState], key: jax.Array) -> list[Nest]:
        """The items of each table of fixed data that go with one super-batch."""
        samples = []
        for number, (fixed, state) in enumerate(zip(self._algorithm.fixed_tables, states, strict=True)):
            _, sample = fixed.table.sample(state, jax.random.fold_in(key, number), fixed.sample_size)
            samples.append(sample.data)
        return samples

    def _learn_from_rollout(
        self, learner: LearnerState, steps: Unroll, samples: list[Nest]
    ) -> tuple[LearnerState, Learned]:
        rollout = self.table.as_sampled(cut_into_unrolls(self._adder.kind, steps))
        probability = jnp.ones(self.schedule.super_batch_size, jnp.float32)
        learner, output = self._step_learner(learner, Batch(rollout, probability), *samples)
        return learner, self._totals(output)

    def _learn_from_table(
        self,
        learner: LearnerState,
        table: device.TableState,
        fixed: list[device.TableState],
        key: jax.Array,
        super_batches: jax.Array,
    ) -> tuple[LearnerState, device.TableState, Learned]:
        Carry = tuple[LearnerState, device.TableState, Learned]

        def learn(number: jax.Array, carry: Carry) -> Carry:
            learner, table, learned = carry
            sampling_key = jax.random.fold_in(key, number)
            table, sample = self.table.sample(table, sampling_key, self.schedule.super_batch_size)
            samples = self._sample_fixed(fixed, sampling_key)
            learner, output = self._step_learner(learner, Batch(sample.data, sample.probability), *samples)
            if self._algorithm.updates_priorities and output.priorities is not None:
                is_given = True if output.has_priorities is None else output.has_priorities[:, None]
                is_given = jnp.broadcast_to(is_given, output.priorities.shape)
                table = self.table.update_priorities(table, sample.slots, output.priorities.ravel(), is_given.ravel())
            return learner, table, jax.tree.map(jnp.add, learned, self._totals(output))

        return jax.lax.fori_loop(0, super_batches, learn, (learner, table, self._nothing_learned()))

    def _totals(self, output: StepOutput) -> Learned:
        """The totals of one super-batch, each over the updates that applied its loss."""
        values, is_measured = stacked_metrics(output, self.metric_names)
        return Learned(jnp.int32(1), values.sum(0, where=is_measured), is_measured.sum(0, dtype=jnp.int32))

    def _nothing_learned(self) -> Learned:
        metrics = len(self.metric_names)
        return Learned(jnp.int32(0), jnp.zeros(metrics, jnp.float32), jnp.zeros(metrics, jnp.int32))


def _with_row(rows: Nest, index: jax.Array, new: Nest) -> Nest:
    """The pytree with one row of each leaf replaced. Under `vmap`, JAX 0.4 skips a write at an unsigned index."""
    update = functools.partial(jax.lax.dynamic_update_index_in_dim, index=index, axis=0)
    return jax.tree.map(update, rows, new)
