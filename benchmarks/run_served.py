"""Times inserts into a server in another process, and then samples from it, and prints a line of JSON."""

import contextlib
import itertools
import json
import os
import subprocess
import sys
import time
from collections.abc import Iterator

import numpy as np
from acme.types import Transition

from acmekit import replay
from acmekit.replay.served import access
from acmekit.replay.served.client import ServedClient
from acmekit.replay.served.link import Endpoint
from acmekit.replay.served.server import MemoryServer
from acmekit.replay.tables import packed_tables

CHUNK = 32  # The most that an actor writes at once.
STACK, SECONDS = 4, 4.0
BATCH_SIZES = {"small": 256, "pong": 32}
TABLE_SIZES = {"small": 100_000, "pong": 2_000}
RANDOM = np.random.default_rng(0)


def make_chunks(kind: str, frames_file: str) -> list[Transition]:
    """Transitions of CartPole's size, or of stacked frames. There are more frames than a table holds."""
    if kind == "small":
        seen = RANDOM.random((100 * CHUNK + 1, 4), np.float32)
    else:
        frames = np.load(frames_file)
        seen = np.stack([frames[age : len(frames) - STACK + age] for age in range(STACK)], axis=-1)
    one = np.ones(CHUNK, np.float32)
    return [
        Transition(seen[start : start + CHUNK], one.astype(np.int32), one, one, seen[start + 1 : start + CHUNK + 1])
        for start in range(0, len(seen) - CHUNK, CHUNK)
    ]


def make_server(library: str, kind: str) -> MemoryServer | replay.Server:
    seen = np.zeros(4, np.float32) if kind == "small" else np.zeros((84, 84, STACK), np.uint8)
    table = replay.recipes.prioritized("t", TABLE_SIZES[kind], Transition(seen, np.int32(0), 0.0, 0.0, seen))
    if "memory" in library:
        return MemoryServer(replay.MemoryClient([table], compress="compressed" in library))
    return replay.Server(packed_tables([table]) if "packed" in library else [table])


def serve(library: str, kind: str) -> None:
    """Prints its address, and serves until its input is closed."""
    with make_server(library, kind) as server:
        print(f"localhost:{server.port}", flush=True)
        sys.stdin.read()


@contextlib.contextmanager
def connected(library: str, kind: str) -> Iterator[replay.ReplayClient]:
    command = [sys.executable, __file__, "serve", library, kind]
    environment = os.environ | {access.TOKEN_VARIABLE: access.token()}
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True, env=environment) as server:
        address = server.stdout.readline().strip()
        client = ServedClient(Endpoint(address)) if "memory" in library else replay.Client(address)
        with contextlib.closing(client):
            yield client


def inserts_per_second(client: replay.ReplayClient, chunks: list[Transition]) -> float:
    client.add_batch("t", chunks[-1])
    client.flush()
    started = time.perf_counter()
    for count, chunk in enumerate(itertools.cycle(chunks), 1):
        client.add_batch("t", chunk)
        if time.perf_counter() > started + SECONDS:
            client.flush()
            return count * CHUNK / (time.perf_counter() - started)
    raise AssertionError


def samples_per_second(client: replay.ReplayClient, batch_size: int) -> float:
    """Each batch is given new priorities."""
    dataset = client.dataset("t", batch_size)
    next(dataset)
    started, count = time.perf_counter(), 0
    while time.perf_counter() < started + SECONDS:
        client.update_priorities("t", next(dataset).info.key, RANDOM.random(batch_size) + 0.01)
        count += batch_size
    client.flush()
    return count / (time.perf_counter() - started)


def main(library: str, kind: str, frames_file: str) -> None:
    chunks = make_chunks(kind, frames_file)
    with connected(library, kind) as client:
        inserts = inserts_per_second(client, chunks)
        samples = samples_per_second(client, BATCH_SIZES[kind])
    result = {"inserts": inserts, "samples": samples}
    if "memory" in library:  # Where the launchers put this engine's tables.
        with make_server(library, kind) as server:
            client = server.client()
            inserts_per_second(client, chunks)
            result["samples beside the learner"] = samples_per_second(client, BATCH_SIZES[kind])
    print(json.dumps(result))


if __name__ == "__main__":
    if sys.argv[1] == "serve":
        serve(*sys.argv[2:])
    else:
        main(*sys.argv[1:])
