"""A Reverb server inside this process, closed to other hosts, and connections to any server."""

import contextlib
import os
import socket
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from acmekit.errors import RunError, UsageError
from acmekit.replay.declarations import Table
from acmekit.replay.reverb.checkpoints import newest_in, staging
from acmekit.replay.reverb.loading import GRPC_GUARD, load_reverb
from acmekit.system.output import native_output_to

if TYPE_CHECKING:
    from acmekit.replay.reverb.client import Client


class Server:
    """Reverb in this process. It serves until `stop`, or the end of a `with` block.

    Args:
        tables: The tables.
        port: Where to listen; by default, on a free port.
        snapshots: A directory. It starts from the newest checkpoint there, which a client's `snapshot` replaces.
        fallback: One checkpoint, to start from while `snapshots` has none.
        listen_all: Opens it to other hosts.
        start_empty: Loads neither `snapshots` nor `fallback`.
    """

    def __init__(
        self,
        tables: Sequence[Table],
        *,
        port: int | None = None,
        snapshots: Path | None = None,
        fallback: Path | None = None,
        listen_all: bool = False,
        start_empty: bool = False,
    ) -> None:
        reverb = load_reverb()
        GRPC_GUARD.check()
        GRPC_GUARD.users.add(self)
        if port is not None:
            _require_free(port)
        self._clients: list[Client] = []
        with contextlib.ExitStack() as stack, native_output_to(os.devnull):
            folder = Path(snapshots or stack.enter_context(tempfile.TemporaryDirectory(prefix="acmekit-replay-")))
            destination = stack.enter_context(staging(folder))
            source = None if start_empty else newest_in(folder.resolve()) or fallback
            checkpointer = reverb.checkpointers.DefaultCheckpointer(
                destination, fallback_checkpoint_path=source and str(source)
            )
            server = reverb.Server(list(tables), port=port, checkpointer=checkpointer)
            stack.callback(server.stop)
            self.port: int = server.port
            if not listen_all:
                _bind_to_loopback(self.port)
            self._cleanup = stack.pop_all()
        self.address = f"localhost:{self.port}"

    def client(self) -> "Client":
        """A new client, which is closed when the server stops."""
        GRPC_GUARD.check()
        self._clients.append(connect(self.address))
        return self._clients[-1]

    def stop(self) -> None:
        """Closes the clients that it made, and stops serving. In a forked process it does nothing."""
        if GRPC_GUARD.is_forked:
            return
        with native_output_to(os.devnull):
            for client in self._clients:  # Reverb 0.7 waits five seconds for a writer that is still open.
                client.close()
            self._cleanup.close()

    def __enter__(self) -> "Server":
        return self

    def __exit__(self, *_: object) -> None:
        self.stop()


def client_class() -> type["Client"]:
    """`Client`, which derives from Reverb's and so cannot be imported before Reverb is loaded."""
    load_reverb()
    from acmekit.replay.reverb.client import Client

    return Client


def connect(address: str, timeout: float = 30) -> "Client":
    """A client of the server at HOST:PORT, which must answer within `timeout` seconds."""
    return client_class()(address, timeout)


def _require_free(port: int) -> None:
    # gRPC sets SO_REUSEPORT, so two servers would share a port in silence and split the traffic.
    try:
        socket.create_server(("", port)).close()
    except (OSError, OverflowError) as error:
        raise UsageError(f"cannot listen on port {port}: {error}\nChoose another --port.") from None


def _bind_to_loopback(port: int) -> None:
    """Reverb listens on every interface and has no option for it, so its socket is tied to `lo` afterwards."""
    bound = False
    for name in os.listdir("/proc/self/fd"):
        # Most descriptors are not sockets, and some close while they are looked at.
        with contextlib.suppress(OSError):
            if not os.readlink(f"/proc/self/fd/{name}").startswith("socket:"):
                continue
            with socket.socket(fileno=os.dup(int(name))) as candidate:
                if _listens_on(candidate, port):
                    candidate.setsockopt(socket.SOL_SOCKET, socket.SO_BINDTODEVICE, b"lo")
                    bound = True
    if not bound:
        raise RunError(
            "cannot close the replay server to other hosts, which needs Linux 5.7 or newer.\n"
            "On a network that you trust, pass --listen-all; Reverb has no authentication."
        )


def _listens_on(candidate: socket.socket, port: int) -> bool:
    if candidate.family == socket.AF_UNIX or not candidate.getsockopt(socket.SOL_SOCKET, socket.SO_ACCEPTCONN):
        return False
    return candidate.getsockname()[1] == port
