"""Fills one library's prioritised buffer, times its sampling, and prints a line of JSON."""

import json
import os
import sys
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

BATCH, EXPONENT, CHUNK, SECONDS = 256, 0.6, 100, 2.0
RANDOM = np.random.default_rng(0)
Cycle = Callable[[], Any]


def make_chunk(kind: str) -> dict[str, np.ndarray]:
    """Transitions. A frame is plain apart from a few rows, so that Reverb can compress it as it does a game's."""
    seen = RANDOM.random((CHUNK, 4), np.float32)
    if kind == "frames":
        seen = np.full((CHUNK, 84, 84, 4), 80, np.uint8)
        seen[:, ::12] = RANDOM.integers(256, size=seen[:, ::12].shape)
    one = np.ones(CHUNK, np.float32)
    return {"seen": seen, "action": one.astype(np.int32), "reward": one, "discount": one, "next_seen": seen.copy()}


def chunks(chunk: dict[str, np.ndarray], size: int) -> Iterator[dict[str, np.ndarray]]:
    """The chunk, as often as fills a buffer. Its frames change each time, so that no two are the same."""
    for _ in range(size // CHUNK):
        if chunk["seen"].ndim > 2:
            for name in ("seen", "next_seen"):
                chunk[name][:, 0] = RANDOM.integers(256, size=chunk[name][:, 0].shape)
        yield chunk


def priorities() -> np.ndarray:
    return RANDOM.random(BATCH) + 0.01


def resident_bytes() -> int:
    return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")


# Each of these yields once its imports are done, and then its name and one cycle for each way to read the buffer.
def cpprb(chunk: dict[str, np.ndarray], size: int) -> Iterator[tuple[str, Cycle] | None]:
    from cpprb import PrioritizedReplayBuffer

    yield None
    fields = {name: {"shape": leaf.shape[1:] or 1, "dtype": leaf.dtype} for name, leaf in chunk.items()}
    buffer = PrioritizedReplayBuffer(size, fields, alpha=EXPONENT)
    for items in chunks(chunk, size):
        buffer.add(**items)
    yield "cpprb", lambda: buffer.update_priorities(buffer.sample(BATCH)["indexes"], priorities())


def flashbax(chunk: dict[str, np.ndarray], size: int) -> Iterator[tuple[str, Cycle] | None]:
    import jax
    from flashbax.buffers.prioritised_item_buffer import make_prioritised_item_buffer

    buffer = make_prioritised_item_buffer(size, BATCH, BATCH, add_batches=True, priority_exponent=EXPONENT)
    add, sample = jax.jit(buffer.add, donate_argnums=0), jax.jit(buffer.sample)
    update, keys = (
        jax.jit(buffer.set_priorities, donate_argnums=0),
        np.asarray(jax.random.split(jax.random.PRNGKey(0), 999)),
    )
    yield None
    state = buffer.init(jax.tree.map(lambda leaf: leaf[0], chunk))
    for items in chunks(chunk, size):
        state = add(state, items)

    def cycle() -> None:
        nonlocal state
        batch = sample(state, keys[RANDOM.integers(len(keys))])
        state = jax.block_until_ready(update(state, batch.indices, priorities()))

    yield "flashbax", cycle


def acmekit(chunk: dict[str, np.ndarray], size: int, engine: str = "reverb") -> Iterator[tuple[str, Cycle] | None]:
    from acmekit import replay

    example = {name: leaf[0] for name, leaf in chunk.items()}
    replay.signature(example)
    yield None
    buffer = replay.ReplayBuffer(example, size, priority_exponent=EXPONENT, engine=engine)
    for items in chunks(chunk, size):
        buffer.add_batch(items)
    client, table, dataset = buffer.client, buffer.info().name, buffer.client.dataset(buffer.name, BATCH)
    name = "acmekit-memory" if engine == "memory" else "acmekit"
    yield name, lambda: client.update_priorities(table, next(dataset).info.key, priorities())
    if engine == "reverb":
        from acme.datasets import make_reverb_dataset

        theirs = make_reverb_dataset(buffer.address, BATCH, table=table).as_numpy_iterator()
        yield (
            "acme",
            lambda: client.mutate_priorities(table, dict(zip(next(theirs).info.key, priorities(), strict=True))),
        )


def microseconds(cycle: Cycle) -> float:
    started, count = time.monotonic(), 0
    while (elapsed := time.monotonic() - started) < SECONDS:
        cycle()
        count += 1
    return 1e6 * elapsed / count


def main(library: str, kind: str, size: int) -> None:
    name, *engine = library.split("-")
    stages = {"cpprb": cpprb, "flashbax": flashbax, "acmekit": acmekit}[name](make_chunk(kind), size, *engine)
    next(stages)
    before, results, growth = resident_bytes(), {}, 0
    for name, cycle in filter(None, stages):
        growth = growth or resident_bytes() - before
        results[name] = {"microseconds": [microseconds(cycle) for _ in range(4)][1:], "bytes": growth / size}
    print(json.dumps(results), flush=True)
    os._exit(0)  # Acme's dataset cannot be cancelled, and freeing a million items is slow.


if __name__ == "__main__":
    main(sys.argv[1], sys.argv[2], int(sys.argv[3]))
