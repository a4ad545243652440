"""The launcher that runs each node as a local process."""

from acmekit.distributed.supervisor import Supervisor
from acmekit.system.stopping import Stop
from acmekit.training.context import RunContext


def launch(context: RunContext, stop: Stop) -> None:
    """Carries out the run."""
    supervisor = Supervisor(context)
    supervisor.claim()
    supervisor.run(stop, supervisor.spawn)
