"""The launcher that runs each node as a local process."""

from acmekit.launch.experiment import Job
from acmekit.launch.stopping import Stop
from acmekit.launch.supervisor import Supervisor


def launch(job: Job, stop: Stop) -> None:
    supervisor = Supervisor(job)
    supervisor.claim()
    supervisor.run(stop, supervisor.spawn)
