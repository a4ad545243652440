"""How a node finds the replay server."""

import dataclasses
import logging
import time

from acmekit.replay.addresses import engine_at, unreachable
from acmekit.replay.served.link import Endpoint
from acmekit.runs import RunDirectory, summary
from acmekit.runs.nodes import NodeFiles
from acmekit.runs.options import CONNECT_SECONDS, RunOptions
from acmekit.system.stopping import Stop
from acmekit.system.timers import Interval

_log = logging.getLogger(__name__)

_FIXED_ADDRESS_SECONDS = 30
_REPORT_SECONDS = 20.0


class RunFinished(Exception):
    """The run has ended, so there is nothing to connect to."""


@dataclasses.dataclass(frozen=True)
class AddressResolver:
    """Where replay may be: at fixed addresses or, without any, at those that it last wrote into a run directory."""

    seconds: float
    """How long replay may stay silent before a node gives up."""
    fixed: tuple[str, ...] = ()
    directory: RunDirectory | None = None
    reconnect_seconds: float | None = None
    """Takes the place of `seconds` once the node has lost a connection, if it is given."""

    @classmethod
    def of(cls, options: RunOptions, directory: RunDirectory | None) -> "AddressResolver":
        """The resolver for the address in the options or, if they have none, for the directory."""
        if options.address:
            return cls(options.connect_seconds or _FIXED_ADDRESS_SECONDS, (options.address,), directory)
        return cls(options.connect_seconds or CONNECT_SECONDS, directory=directory)

    @classmethod
    def under_supervisor(cls, options: RunOptions, addresses: list[str]) -> "AddressResolver":
        """The resolver for a remote node. It is patient once it has connected, as the supervisor watches replay."""
        return cls(
            options.connect_seconds or _FIXED_ADDRESS_SECONDS,
            tuple(addresses),
            reconnect_seconds=options.connect_seconds or CONNECT_SECONDS,
        )

    def candidates(self) -> list[str]:
        return list(self.fixed) or (NodeFiles(self.directory).addresses() if self.directory else [])

    def endpoint(self, address: str) -> Endpoint:
        """The memory engine at an address, with the token that it has left in the run directory, if it has."""
        return Endpoint(address, token=NodeFiles(self.directory).replay_token() if self.directory else None)

    def run_is_finished(self) -> bool:
        """Whether the run has finished. Only a node that finds replay through the run directory can tell."""
        return self.directory is not None and not self.fixed and summary.is_finished(self.directory)

    def resolve(self, stop: Stop) -> tuple[str, str]:
        """Waits until replay answers, and returns its address and engine. Raises `RunFinished` if the run ends."""
        deadline = time.monotonic() + self.seconds
        report = Interval(_REPORT_SECONDS)
        while True:
            candidates = self.candidates()
            for address in candidates:
                if engine := engine_at(address):
                    return address, engine
            if self.run_is_finished():
                raise RunFinished
            place = " or ".join(candidates) or f"the address that `acmekit serve` writes into {self.directory}"
            if time.monotonic() > deadline:
                raise unreachable(place, self.seconds)
            if report.is_due():
                _log.info(f"waiting for replay at {place}")
            stop.sleep(0.1)
