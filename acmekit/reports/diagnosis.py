"""What a run is doing and what holds it back, from the files that it keeps. Reading them cannot disturb it."""

import dataclasses
import math
import statistics
import time
from typing import NamedTuple, TypedDict

from acmekit.runs import RunDirectory
from acmekit.runs.nodes import NodeFiles
from acmekit.runs.options import RunOptions
from acmekit.runs.record import RunRecord
from acmekit.runs.rollback import how_to_restore
from acmekit.runs.status import ACTING, EVALUATING, LEARNING, STARTING, WAITING, Progress
from acmekit.runs.summary import read_summary
from acmekit.system import files
from acmekit.types import ActingTime

LIVE_STATES = ("starting", "running", "silent")

_SILENCE_SECONDS = 30.0
# A side that waits for less than this share of its time is not being held up.
_WAITING_SHARE = 0.25
# A worker's round trip costs about a tenth of a millisecond, so a faster step gains nothing from one.
_SLOW_STEP_MS = 0.5


class NodeView(TypedDict, total=False):
    """One node. It has the figures that apply to its kind."""

    state: str
    steps_per_second: float
    updates_per_second: float
    waiting_share: float


@dataclasses.dataclass(frozen=True)
class Acting:
    """How an actor's environments are stepped, and the mean time of one step of them all."""

    form: str
    environment_ms: float
    policy_ms: float
    has_separate_copies: bool


@dataclasses.dataclass(frozen=True)
class Diagnosis:
    """The object that `acmekit status --json` prints."""

    state: str
    """One of `LIVE_STATES`, `killed`, or the status in the run's summary."""
    error: str | None
    agent: str
    launcher: str
    replay: str
    pack_replay: bool
    steps: int
    actor_steps: int
    learner_steps: int
    train_seconds: float
    episode_return: float | None
    eval_return: float | None
    time_shares: dict[str, float]
    """The share of its time that the learner's process has spent in each phase."""
    tables: dict[str, dict[str, float | None]]
    nodes: dict[str, NodeView]
    bottleneck: str | None
    verdict: str
    offline: bool = False
    """Whether `steps` counts updates."""
    on_policy: dict[str, int] | None = None
    acting: Acting | None = None
    """None where no actor has been timed, as in a compiled or an offline run."""
    eval_metrics: dict[str, float] = dataclasses.field(default_factory=dict)


class _Verdict(NamedTuple):
    bottleneck: str | None
    advice: str


def diagnose(directory: RunDirectory) -> Diagnosis:
    """Looks at the run in a directory, whether it is going or has ended."""
    record = RunRecord.read(directory)
    summary = read_summary(directory)
    written = Progress.read(directory)
    progress = written or Progress()
    node_files = NodeFiles(directory)
    state = summary.status if summary else _state_without_summary(node_files, written)
    totals = summary or progress
    if state not in LIVE_STATES:  # The rates over the whole run, in place of the recent ones.
        seconds = max(totals.train_seconds, 1e-9)
        progress = dataclasses.replace(
            progress,
            recent_steps_per_second=totals.actor_steps / seconds,
            recent_updates_per_second=totals.learner_steps / seconds,
        )
    is_packed = record.options.replay == "reverb" and bool(record.options.pack_replay)
    verdict = _verdict(state, progress, record.options, directory.checkpoints.count() > 0)
    if way_back := how_to_restore(directory):
        verdict = verdict._replace(advice=f"{verdict.advice} Also, {way_back}")
    return Diagnosis(
        state=state,
        error=summary.error if summary else None,
        agent=record.builder.label,
        launcher=record.options.launcher,
        replay=record.options.engine,
        pack_replay=is_packed,
        steps=record.steps,
        actor_steps=totals.actor_steps,
        learner_steps=totals.learner_steps,
        train_seconds=totals.train_seconds,
        episode_return=progress.episode_return,
        eval_return=progress.eval_return,
        time_shares=_time_shares(progress),
        tables={name: _table(progress, name) for name in progress.tables},
        nodes=_nodes(state, progress, record.options, node_files),
        bottleneck=verdict.bottleneck,
        verdict=verdict.advice,
        offline=record.offline,
        on_policy=progress.on_policy,
        acting=_acting(progress),
        eval_metrics=progress.eval_metrics,
    )


def _quiet_seconds(progress: Progress) -> float:
    return time.time() - progress.time if progress.time else 0.0


def _state_without_summary(node_files: NodeFiles, progress: Progress | None) -> str:
    owner = node_files.owner()
    if owner is None or (owner.is_on_this_host and not owner.process.find()):
        return "killed"
    if progress is None:
        return "starting"
    return "silent" if _quiet_seconds(progress) > _SILENCE_SECONDS else "running"


def _time_shares(progress: Progress) -> dict[str, float]:
    spent = {phase: seconds for phase, seconds in progress.seconds_spent.items() if phase != STARTING}
    total = sum(spent.values())
    return {phase: seconds / total for phase, seconds in spent.items()} if total else {}


def _acting(progress: Progress) -> Acting | None:
    """The times of the actor in the learner's process, or else of all actors together."""
    times = [progress.acting, *(files.from_json(ActingTime, actor.acting) for actor in progress.actors.values())]
    times = [each for each in times if each.batch_steps]
    if not times:
        return None
    steps = sum(each.batch_steps for each in times)
    return Acting(
        form=times[0].form,
        environment_ms=1000 * sum(each.environment_seconds for each in times) / steps,
        policy_ms=1000 * sum(each.policy_seconds for each in times) / steps,
        has_separate_copies=times[0].has_separate_copies,
    )


def _table(progress: Progress, name: str) -> dict[str, float | None]:
    counts = progress.tables[name]
    limiter = progress.limiters.get(name, {})
    beyond_minimum = counts["inserts"] - limiter.get("min_size", 0)
    measured = counts["samples"] / beyond_minimum if beyond_minimum > 0 else None
    return {**counts, **limiter, "measured_samples_per_insert": measured}


def _nodes(state: str, progress: Progress, options: RunOptions, node_files: NodeFiles) -> dict[str, NodeView]:
    learner = NodeView(state=progress.doing, updates_per_second=progress.recent_updates_per_second)
    if options.is_one_process:
        learner["steps_per_second"] = progress.recent_steps_per_second
        nodes = {"process": learner}
    else:
        learner["waiting_share"] = _time_shares(progress).get(WAITING, 0.0)
        nodes = {"learner": learner}
        for name, actor in progress.actors.items():
            nodes[name] = NodeView(
                state=actor.state, steps_per_second=actor.steps_per_second, waiting_share=actor.waiting_share
            )

    if state not in LIVE_STATES:
        for node in nodes.values():
            node["state"] = "ended"
        return nodes
    owner = node_files.owner()
    for name in node_files.names():
        node = nodes.setdefault(name, NodeView(state="running"))
        if owner and owner.is_on_this_host and not node_files.is_alive(name):
            node["state"] = "not running"
    return nodes


def _verdict(state: str, progress: Progress, options: RunOptions, has_checkpoint: bool) -> _Verdict:
    if state == "killed":
        resuming = "continues from its last checkpoint" if has_checkpoint else "starts again, as nothing was saved"
        return _Verdict(None, f"Its process is gone and wrote no summary. `acmekit resume` {resuming}.")
    if state == "silent":
        advice = f"No word for {_quiet_seconds(progress):,.0f} s, since it was {progress.doing}. See logs/run.log."
        return _Verdict(None, advice)
    shares = _time_shares(progress)
    if not (progress.tables and shares):
        return _Verdict(None, "There are no timings to judge by.")

    name, counts = next(iter(progress.tables.items()))
    min_size = progress.limiters.get(name, {}).get("min_size", 0)
    if not counts["samples"] and counts["size"] < min_size:
        return _Verdict("actors", f"Replay is filling: learning starts at {min_size:,} items (--min-replay-size).")
    evaluating = shares.get(EVALUATING, 0.0)
    if evaluating >= max(_WAITING_SHARE, *shares.values()):
        advice = "Raise --eval-every, or lower --eval-episodes."
        return _Verdict("evaluation", f"Evaluation takes {evaluating:.0%} of the time. {advice}")
    if options.launcher == "compiled":
        finding = "Acting and learning run as one compiled program, and are not timed apart."
        return _Verdict(None, f"{finding} For more steps a second, raise --num-envs, or sweep several --seeds at once.")
    quicker_acting = _quicker_acting(_acting(progress), options)
    if progress.on_policy or (progress.learner_steps and not progress.actor_steps):
        return _verdict_without_a_ratio(shares, progress, quicker_acting)
    if options.launcher == "single":
        return _verdict_on_one_process(shares, progress, options, quicker_acting)
    return _verdict_on_several_processes(shares, progress, options, quicker_acting)


def _verdict_without_a_ratio(shares: dict[str, float], progress: Progress, quicker_acting: str) -> _Verdict:
    """For an on-policy or an offline run, in which nothing overlaps with learning."""
    learning = shares.get(LEARNING, 0.0)
    if learning > 0.5:
        on_gpu = "Raise --batch-size." if progress.on_policy else "Raise --num-sgd-steps-per-step."
        advice = on_gpu if progress.accelerator else "Lower --hidden-sizes, or use a GPU."
        return _Verdict("learner", f"Learning takes {learning:.0%} of the time. {advice}")
    if progress.on_policy:
        return _Verdict("actors", f"Rollouts take {1 - learning:.0%} of the time. {quicker_acting}")
    return _Verdict("replay", f"Samples take {1 - learning:.0%} of the time. Raise --num-sgd-steps-per-step.")


def _verdict_on_one_process(
    shares: dict[str, float], progress: Progress, options: RunOptions, quicker_acting: str
) -> _Verdict:
    acting, learning, waiting = (shares.get(phase, 0.0) for phase in (ACTING, LEARNING, WAITING))
    if waiting > max(acting, learning):
        return _Verdict("replay", f"It waits for samples {waiting:.0%} of the time. {_quicker_replay(options)}")
    if acting > learning:
        return _Verdict("actors", f"Acting takes {acting:.0%} of the time. {quicker_acting}")
    return _Verdict("learner", f"Learning takes {learning:.0%} of the time. {_lighter_learner(progress)}")


def _verdict_on_several_processes(
    shares: dict[str, float], progress: Progress, options: RunOptions, quicker_acting: str
) -> _Verdict:
    learner_waits = shares.get(WAITING, 0.0)
    actors_wait = (
        statistics.fmean(actor.waiting_share for actor in progress.actors.values()) if progress.actors else 0.0
    )
    if learner_waits > _WAITING_SHARE and actors_wait > _WAITING_SHARE:
        finding = f"The learner waits {learner_waits:.0%} of the time and the actors {actors_wait:.0%}."
        return _Verdict("replay", f"{finding} {_quicker_replay(options)}")
    if learner_waits > _WAITING_SHARE:
        finding = f"The learner waits {learner_waits:.0%} of the time."
        return _Verdict("actors", f"{finding} {quicker_acting}")
    if actors_wait > _WAITING_SHARE:
        finding = f"The actors wait {actors_wait:.0%} of the time, so more would not help."
        return _Verdict("learner", f"{finding} {_lighter_learner(progress)}")
    return _Verdict(None, "Neither side waits much for the other.")


def _lighter_learner(progress: Progress) -> str:
    """On a GPU a call and an update each have a fixed cost, which outweighs a small network's arithmetic."""
    if progress.accelerator:
        return "Lower --samples-per-insert, or raise --batch-size or --num-sgd-steps-per-step."
    return "Lower --samples-per-insert or --hidden-sizes, or give it a GPU."


def _quicker_acting(acting: Acting | None, options: RunOptions) -> str:
    """What would make acting quicker. More environments share the cost of the policy, but not that of a simulator."""
    if options.share_environment:
        return "With --share-environment there is one copy, so only a quicker environment or a smaller policy helps."
    more_actors = _more_actors(options)
    if acting is None:
        return f"If there are idle cores, {more_actors}."
    size = options.num_envs or 1
    if acting.policy_ms >= acting.environment_ms:
        return f"The policy takes longer than the environments. Raise --num-envs or, on idle cores, {more_actors}."

    finding = "The environments take longer than the policy"
    if not acting.has_separate_copies:
        return f"{finding}, and are already stepped as one batch. If there are idle cores, {more_actors}."
    in_turn = math.ceil(size / max(1, options.env_workers))
    if acting.environment_ms / in_turn < _SLOW_STEP_MS:
        return f"{finding}, but are too quick to gain from workers. If there are idle cores, {more_actors}."
    flags = "more --env-workers" if options.env_workers else "--env-workers"
    if in_turn == 1:
        flags = "more --num-envs and as many --env-workers"
    return f"{finding}. Step more of them at once, with {flags}. A simulator that computes needs a core for each."


def _more_actors(options: RunOptions) -> str:
    if not options.is_one_process:
        return "raise --num-actors"
    flags = "--launcher processes --num-actors 2"
    if not options.overlap:
        flags += " --overlap"
    if options.act_on == "accelerator":
        flags += " --act-on auto"
    return f"add {flags}"


def _quicker_replay(options: RunOptions) -> str:
    if options.replay == "reverb" and not options.pack_replay:
        return "Try --pack-replay, or --replay memory."
    return "Store smaller items."
