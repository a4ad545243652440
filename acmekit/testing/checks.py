"""What `check_builder` demands of the things that a builder makes."""

from collections.abc import Mapping, Sequence
from typing import Any

import acme
import jax
import numpy as np

from acmekit.errors import AcmekitError
from acmekit.launch.agent import Agent, HeldVariables
from acmekit.replay import TableInfo, signatures
from acmekit.runs import packing
from acmekit.trees import Nest, named_leaves
from acmekit.types import ActorContext, Counts

_RATIO_TOLERANCE = 1.25
# Acme's own actors fetch once in this many calls of `update`.
_UPDATE_CALLS = 1_001
_SCRAMBLES = 24


class CheckFailed(AcmekitError, AssertionError):
    """A builder breaks its contract. The message starts with the method at fault."""


def demand_exact_dtypes(client: Any) -> None:
    """Training casts within a kind of number. Here only the narrowing of 64 bits to 32 is let through."""
    expect_items = client.expect_items

    def strictly(table: str, spec: Nest) -> None:
        expect_items(table, spec)
        declared = signatures.columns(client.signature(table))
        for name, (_, dtype) in signatures.columns(spec).items():
            wanted = declared[name][1]
            if wanted != dtype and (wanted.kind, wanted.itemsize, dtype.itemsize) != (dtype.kind, 4, 8):
                raise CheckFailed(f"make_adder: it writes {name} as {dtype}, but table {table!r} declares {wanted}.")

    client.expect_items = strictly


def tables_can_fill(
    declared: Sequence[TableInfo], before: Mapping[str, TableInfo], after: Mapping[str, TableInfo]
) -> None:
    """`before` and `after` acting. A table that only the learner filled must already hold its minimum."""
    for table in declared:
        if 0 < (count := before[table.name].inserts) == after[table.name].inserts < table.min_size:
            raise CheckFailed(
                f"make_replay_tables: table {table.name!r} needs {table.min_size:,} items, but it was given {count:,} "
                "and the adder writes no more.\nLower its minimum size."
            )


def limiters_agree(declared: Sequence[TableInfo], *moments: Mapping[str, TableInfo]) -> None:
    """The moments are after acting, after one learner step, and after a few more."""
    written, first, last = moments
    paces = {}
    for table in declared:
        inserts, samples = written[table.name].inserts, last[table.name].samples - first[table.name].samples
        if table.has_ratio and inserts and not last[table.name].samples:
            raise CheckFailed(
                f"make_replay_tables: nothing reads table {table.name!r}, so its rate limiter would soon block the "
                "adder for ever.\nRead it, or give it a MinSize limiter."
            )
        if table.has_ratio and samples:
            paces[table.name] = inserts * table.samples_per_insert / samples
    slow, fast = (choose(paces, key=paces.__getitem__, default="") for choose in (min, max))
    if paces and paces[fast] > _RATIO_TOLERANCE * paces[slow]:
        raise CheckFailed(
            f"make_replay_tables: the samples_per_insert of table {fast!r} calls for {paces[fast] / paces[slow]:.1f} "
            f"times as many learner steps as that of {slow!r}, so the two would block each other.\n"
            "Make them agree with the batch sizes, or give one a MinSize limiter."
        )


def _state(learner: Any) -> Nest:
    try:
        return learner.save()
    except NotImplementedError:
        return None


def _arrays(nest: Nest) -> dict[str, np.ndarray]:
    return {name: packing.as_array(name, leaf).copy() for name, leaf in named_leaves(nest).items()}


def weights_of(learner: Any) -> dict[str, np.ndarray]:
    """All that the shared learner trains; of any other, what its actors are sent."""
    trained = getattr(getattr(_state(learner), "parameters", None), "online", None)
    return _arrays(learner.get_variables(["policy"])[0] if trained is None else trained)


def learner_learns(before: Mapping[str, np.ndarray], after: Mapping[str, np.ndarray], learner: Any) -> None:
    state = _arrays(_state(learner))
    for name, leaf in (dict(after) | state).items():
        if not np.isfinite(leaf).all():
            raise CheckFailed(f"make_loss or the learner's step: {name or 'the policy'} is not finite after a step.")
    moved = {name for name, leaf in after.items() if not np.array_equal(leaf, before.get(name, ()))}
    if not moved:
        raise CheckFailed(f"make_loss or the learner's step: it changes none of {', '.join(after) or 'the weights'}.")
    # Weight decay moves a module that has no gradient, but Adam's first moment then stays at zero.
    for name, leaf in state.items():
        if name.startswith("optimizers/") and "/mu/" in name and not leaf.any():
            moved.discard(f"{name.split('/')[1]}/{name.partition('/mu/')[2]}")
    modules = {name.rpartition("/")[0] for name in after} - {name.rpartition("/")[0] for name in moved} - {""}
    if modules:
        raise CheckFailed(
            f"make_loss: no gradient reaches {', '.join(sorted(modules))}.\n"
            "Use it in a loss that trains its part, or look for a stop_gradient or an argmax in the way."
        )


class CountingSource(acme.VariableSource):
    def __init__(self, learner: Any) -> None:
        self.learner, self.fetches = learner, 0

    def get_variables(self, names: Sequence[str]) -> list[Nest]:
        self.fetches += 1
        return self.learner.get_variables(names)


def actor_follows(agent: Agent, actor: Any, source: CountingSource, environments: Any) -> None:
    """The training actor must fetch again, and an evaluating one must act otherwise on other weights."""
    fetches = source.fetches
    if not any(actor.update() or source.fetches > fetches for _ in range(_UPDATE_CALLS)):
        raise CheckFailed("make_actor: the actor's update() never calls variable_source.get_variables(['policy']).")
    (weights,), random = source.learner.get_variables(["policy"]), np.random.default_rng(0)
    if not jax.tree.leaves(weights):
        raise CheckFailed("make_parts: no part has acts=True, so actors are sent no weights.")
    packing.pack_with_structure(weights)
    sources = [HeldVariables(weights, Counts(10**9, 10**9)) for _ in range(2)]
    actors = [agent.make_actor(0, ActorContext(0, 1, environments.size), each) for each in sources]

    def scrambled(leaf: Any) -> Any:
        dtype = np.asarray(leaf).dtype
        return np.asarray(random.normal(size=np.shape(leaf)), dtype) if dtype.kind == "f" else leaf

    for _ in range(1 + _SCRAMBLES):
        observation, actions = environments.reset(), []
        for each in actors:
            for _ in range(_UPDATE_CALLS):
                each.update()
            each.observe_first_batch(observation, np.ones(environments.size, bool))
            actions.append(jax.tree.leaves(each.select_action_batch(observation)))
        if sources[1].policy is not weights and not all(map(np.array_equal, *actions)):
            return
        sources[1].policy = jax.tree.map(scrambled, weights)
    raise CheckFailed(
        "make_actor or make_policy: the evaluation actor takes the same actions whatever the variable_source gives."
    )


def restore_through_bytes(state: Nest, twin: Any) -> None:
    twin.restore(packing.unpack_into(twin.save(), packing.pack(state)))


def same_learners(learner: Any, twin: Any, when: str) -> None:
    ours, theirs = (
        _arrays({"state": each.save(), "policy": each.get_variables(["policy"])[0]}) for each in (learner, twin)
    )
    for name, leaf in ours.items():
        if name not in theirs or not np.allclose(leaf, theirs[name], rtol=1e-5, atol=1e-7):
            raise CheckFailed(f"the learner's save or restore: {name} differs {when}.")
