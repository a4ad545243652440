"""A Reverb server inside this process, closed to other hosts."""

import contextlib
import os
import socket
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from acmekit.errors import RunError, UsageError
from acmekit.replay.backend import load_reverb, native_output_to

if TYPE_CHECKING:
    from acmekit.replay.client import Client


class Server:
    """Serves tables until `stop`, or the end of a `with` block.

    With `snapshots`, it starts from the newest Reverb checkpoint in that directory and writes new ones there.
    Reverb deletes everything else in it. `fallback` is one checkpoint, to start from while there is none.
    """

    def __init__(
        self,
        tables: Sequence[Any],
        *,
        port: int | None = None,
        snapshots: Path | None = None,
        fallback: Path | None = None,
        listen_all: bool = False,
    ) -> None:
        reverb = load_reverb()
        if port is not None:
            _require_free(port)
        self._clients: list[Client] = []
        with contextlib.ExitStack() as stack, native_output_to(os.devnull):
            folder = snapshots or stack.enter_context(tempfile.TemporaryDirectory(prefix="acmekit-replay-"))
            checkpointer = reverb.checkpointers.DefaultCheckpointer(
                str(Path(folder).resolve()), fallback_checkpoint_path=fallback and str(fallback)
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
        from acmekit.replay.client import Client

        self._clients.append(Client(self.address))
        return self._clients[-1]

    def stop(self) -> None:
        with native_output_to(os.devnull):
            for client in self._clients:  # Reverb 0.7 waits five seconds for a writer that is still open.
                client.close()
            self._cleanup.close()

    def __enter__(self) -> "Server":
        return self

    def __exit__(self, *_: object) -> None:
        self.stop()


def is_listening(address: str) -> bool:
    host, _, port = address.rpartition(":")
    try:
        socket.create_connection((host.strip("[]"), int(port)), timeout=2).close()
    except OSError:
        return False
    return True


def unreachable(address: str, seconds: float) -> RunError:
    return RunError(
        f"the replay server at {address} did not answer within {seconds:g} s.\n"
        "Check that it is running and, if it is on another host, that it was started with --listen-all."
    )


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
        with contextlib.suppress(OSError), contextlib.ExitStack() as stack:
            if not os.readlink(f"/proc/self/fd/{name}").startswith("socket:"):
                continue
            each = stack.enter_context(socket.socket(fileno=os.dup(int(name))))
            is_listener = each.family != socket.AF_UNIX and each.getsockopt(socket.SOL_SOCKET, socket.SO_ACCEPTCONN)
            if is_listener and each.getsockname()[1] == port:
                each.setsockopt(socket.SOL_SOCKET, socket.SO_BINDTODEVICE, b"lo")
                bound = True
    if not bound:
        raise RunError(
            "cannot close the replay server to other hosts, which needs Linux 5.7 or newer.\n"
            "On a network that you trust, pass --listen-all; Reverb has no authentication."
        )
