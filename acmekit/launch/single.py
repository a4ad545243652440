"""The single-process launcher."""

import contextlib
import time

from acmekit.launch import pace
from acmekit.launch.acting import Acting
from acmekit.launch.agent import Agent
from acmekit.launch.experiment import Job
from acmekit.launch.schedule import Schedule
from acmekit.launch.serving import local_client
from acmekit.launch.stopping import Stop
from acmekit.launch.trainer import Trainer
from acmekit.launch.watchdog import watchdog
from acmekit.replay.backend import native_output_to, table_module


def launch(job: Job, stop: Stop) -> None:
    with contextlib.ExitStack() as stack:
        stack.enter_context(native_output_to(job.directory.log("replay")))
        with stop.protected():  # An exception in the middle of TensorFlow's import can abort the process.
            table_module()
        stop.check()
        started = time.monotonic()
        agent = Agent(job.experiment, job.spaces)
        tables = agent.make_tables(job.options.replay)
        names = [table.name for table in tables]
        client = stack.enter_context(local_client(job, tables))
        client.blocking = False
        initial = client.tables()

        trainer = Trainer(job, agent, client, names, stop, started)
        journal = trainer.journal

        def explain() -> str:
            return "; ".join([f"the process is {trainer.doing}", *map(client.explain, names)])

        stack.enter_context(watchdog(trainer.pulse, explain, job.options.stall_seconds, stop))
        with trainer.running():
            acting = stack.enter_context(contextlib.closing(Acting(job, agent, client, trainer)))
            schedule = stack.enter_context(contextlib.closing(Schedule(trainer, acting, [initial[n] for n in names])))
            while not trainer.has_all_steps:
                trainer.doing = pace.ACTING
                steps, episodes = acting.loop.step()
                journal.actor_steps += steps
                for episode in episodes.values():
                    journal.write_episode(episode)
                if trainer.has_all_steps:
                    acting.write_the_rest()
                schedule.catch_up()
            client.push(0.2)
