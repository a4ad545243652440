"""The learner node, which also keeps the run's counts, metrics and checkpoints."""

import logging
import time
from typing import Any

from acmekit import replay
from acmekit.errors import UsageError
from acmekit.launch import channels, pace, record
from acmekit.launch.agent import FINAL_EVALUATOR, Agent
from acmekit.launch.experiment import Job
from acmekit.launch.monitor import logging_to
from acmekit.launch.nodes.link import Link
from acmekit.launch.serving import require_as_declared
from acmekit.launch.stopping import Stop
from acmekit.launch.trainer import Trainer
from acmekit.launch.watchdog import watchdog
from acmekit.types import Counts

_EXCHANGE_SECONDS = 0.1
_PUBLISH_SECONDS = 0.02
_ACTOR_ROW_SECONDS = 1.0
_SILENT_SECONDS = 15.0
_FORGET_ACTOR_SECONDS = 600.0


def has_evaluator(job: Job) -> bool:
    """Whether a node of its own makes the periodic evaluations. The learner makes the final one."""
    options = job.options
    is_wanted = options.eval_episodes > 0 and 0 < options.eval_every < job.experiment.max_num_actor_steps
    return is_wanted and options.launcher != "manual"


def learn(job: Job, link: Link, stop: Stop) -> None:
    client, started = link.client(), time.monotonic()
    agent = Agent(job.experiment, job.spaces)
    with logging_to(logging.NullHandler()):  # The replay node has said what there is to say about these.
        declared = [replay.describe(table) for table in agent.make_tables()]
    way_out = "Start `acmekit serve` again on this run's directory."
    require_as_declared(client, declared, f"replay at {link.address}", way_out)
    if not client.tables().keys() >= set(channels.names(job)):
        raise UsageError(f"replay at {link.address} was started for another run, or another --lockstep.\n{way_out}")
    names = [table.name for table in declared]
    trainer = Trainer(job, agent, client, names, stop, started)
    exchange = _Exchange(trainer, link.client())

    def explain() -> str:
        return "; ".join([f"the learner is {trainer.doing}", *exchange.whereabouts(), *map(client.explain, names)])

    with (
        watchdog(trainer.pulse, explain, job.options.stall_seconds, stop),
        trainer.running(FINAL_EVALUATOR, link.is_connected),
    ):
        exchange.keep_up(is_first=True)
        while not trainer.has_all_steps:
            link.check()
            trainer.tick()
            trainer.doing = pace.WAITING
            if trainer.ready(_PUBLISH_SECONDS):
                trainer.learn()
            exchange.keep_up()
        if not trainer.stopped_early:
            _finish_the_ratio(trainer, names[0])


def _finish_the_ratio(trainer: Trainer, name: str) -> None:
    """The actors may be a whole error buffer ahead when they stop."""
    while True:
        table = trainer.client.tables()[name]
        if not (table.has_ratio and table.diff > table.min_size * table.samples_per_insert and trainer.ready(1.0)):
            return
        trainer.learn()
        trainer.tick()


class _Exchange:
    """Sends weights and the run's status, and takes in the other nodes' reports."""

    def __init__(self, trainer: Trainer, client: Any) -> None:
        self._trainer, self._client, self._job = trainer, client, trainer.job
        config = getattr(self._job.experiment.builder, "config", None)
        self._period = getattr(config, "variable_update_period", 1)
        self._settings = record.shared_settings(self._job.directory.config())
        self._version, self._next_publication, self._next_exchange = 0, 0.0, 0.0
        self._actors: dict[str, dict[str, Any]] = {}
        """The last report of each actor process, by its id."""
        self._logged: dict[int, float] = {}
        trainer.more_status = self._actors_status
        if has_evaluator(self._job):
            trainer.evaluate_periodically = lambda: self._send_weights(channels.EVALUATION)

    def _send_weights(self, table: str) -> None:
        channels.send(self._client, table, self._trainer.counts()._asdict(), self._trainer.policy())

    def _publish_weights(self) -> None:
        options = self._job.options
        self._send_weights(channels.VARIABLES)
        for index in range(options.num_actors if options.lockstep else 0):
            self._trainer.doing = f"waiting for actor {index} to read its weights (--lockstep)"
            self._send_weights(channels.lockstep_queue(index))
        self._version = self._trainer.journal.learner_steps
        self._next_publication = 0.0 if options.lockstep else time.monotonic() + _PUBLISH_SECONDS

    def keep_up(self, is_first: bool = False) -> None:
        now = time.monotonic()
        is_due = self._trainer.journal.learner_steps >= self._version + self._period and now >= self._next_publication
        if is_first:
            self._send_status()
        if is_first or is_due:
            self._publish_weights()
        if now < self._next_exchange:
            return
        self._next_exchange = now + _EXCHANGE_SECONDS
        tables = self._client.tables()
        if not tables[channels.VARIABLES].size:  # Replay has started again at the same address.
            self._publish_weights()
        if waiting := tables[channels.STATISTICS].size:
            for weights, report in channels.receive(self._client, channels.STATISTICS, waiting):
                if "evaluation" in report:
                    self._trainer.record_evaluation(report["evaluation"], weights, Counts(**report["counts"]))
                else:
                    self._hear(report | {"heard": now})
        self._actors = {key: last for key, last in self._actors.items() if now - last["heard"] < _FORGET_ACTOR_SECONDS}
        self._send_status()

    def _hear(self, report: dict[str, Any]) -> None:
        journal, index = self._trainer.journal, report["actor"]
        self._actors[report["id"]] = report
        journal.actor_steps += report["new_steps"]
        for episode in report.pop("episodes"):
            journal.write_episode(episode | {"actor": index})
        if report["new_steps"] and report["heard"] >= self._logged.get(index, 0.0) + _ACTOR_ROW_SECONDS:
            self._logged[index] = report["heard"]
            row = {name: report[name] for name in ("actor", "steps", "versions_read")}
            journal.write("actors", row | {"policy_lag": max(0, journal.learner_steps - report["version"])})

    def _send_status(self) -> None:
        status = {
            "actor_steps": self._trainer.journal.actor_steps,
            "counted": {key: last["steps"] for key, last in self._actors.items()},
            "max_priorities": self._trainer.client.max_priorities,
            "settings": self._settings | ({"steps": 0} if self._trainer.stopped_early else {}),
        }
        channels.send(self._client, channels.STATUS, status)

    def _actors_status(self) -> dict[str, Any]:
        latest = sorted({last["actor"]: last for last in self._actors.values()}.items())
        return {
            "actors": {
                f"actor_{index}": {
                    "state": last["doing"] if time.monotonic() - last["heard"] < _SILENT_SECONDS else "silent",
                    "steps_per_second": round(last["steps"] / last["seconds"], 1),
                    "waiting_share": last["waiting_share"],
                }
                for index, last in latest
                if last.get("seconds")
            }
        }

    def whereabouts(self) -> list[str]:
        latest = {last["actor"]: last for last in list(self._actors.values())}
        return [
            f"actor {index} was {last['doing']} {time.monotonic() - last['heard']:,.0f} s ago"
            if (last := latest.get(index))
            else f"actor {index} has not been heard from"
            for index in sorted({*latest, *range(self._job.options.num_actors)})[:16]
        ]
