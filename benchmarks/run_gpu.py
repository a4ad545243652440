"""Trains a row of gpu.py without end, in the turns that standard input gives it: run_gpu.py LIBRARY ROW FOLDER."""

import json
import os
import sys
import time
from pathlib import Path
from typing import Any

from gpu_rows import ROWS, Row
from workloads import WORKLOADS

ENDLESS = 10**8
_WARM_UP_PERIODS = 2


def has_gpu(library: str) -> bool:
    if library == "sb3":
        import torch

        return torch.cuda.is_available()
    from jax import default_backend

    return default_backend() == "gpu"


class Turns:
    """Holds the training still, except for a turn of as many seconds as a line of standard input says."""

    def __init__(self, library: str) -> None:
        self._library = library
        self._answers = os.fdopen(os.dup(sys.stdout.fileno()), "w")
        os.dup2(sys.stderr.fileno(), sys.stdout.fileno())  # Libraries print.
        self._periods_to_warm_up = _WARM_UP_PERIODS
        self._updates = self._first_step = 0
        self._started = self._seconds = 0.0

    def look(self, steps: int, updates: int) -> None:
        """Ends the turn if its time is up. Turns begin and end just after an update, and the first one is not timed."""
        has_learned, self._updates = updates > self._updates, updates
        self._periods_to_warm_up -= has_learned
        seconds = time.perf_counter() - self._started
        if not has_learned or self._periods_to_warm_up > 0 or seconds < self._seconds:
            return
        # Only now, as JAX takes acmekit's settings only until it has opened its devices.
        if os.environ.get("JAX_PLATFORMS") != "cpu" and not has_gpu(self._library):
            sys.exit(f"{sys.executable} finds no GPU. Install the CUDA builds of JAX and PyTorch.")
        print(json.dumps((steps - self._first_step) / seconds), file=self._answers, flush=True)
        if not (line := sys.stdin.readline()):
            os._exit(0)
        self._seconds, self._first_step, self._started = float(line), steps, time.perf_counter()


def host_work(name: str) -> dict[str, Any]:
    """The workload, whose exploration is over at once: a peer that explores does not call its network."""
    exploration = {"epsilon_decay_fraction": 100 / ENDLESS} if "epsilon_end" in WORKLOADS[name] else {}
    return WORKLOADS[name] | {"steps": ENDLESS} | exploration


def train_acmekit(name: str, row: Row, folder: Path, turns: Turns) -> None:
    import acmekit
    from acmekit.envs import NamedEnvironment

    seeds, options = 1, {}
    if row.kind == "host":
        from run_acmekit import make_builder

        work = host_work(name)
        builder = make_builder(name, work, mixed_precision=False, normalise=True)
        experiment = acmekit.Experiment(builder, NamedEnvironment(work["environment"]), ENDLESS)
        options = {"num_envs": work.get("num_envs", 1)}
    elif row.kind == "compiled":
        import compiled_workloads
        from run_compiled import make_builder

        work = compiled_workloads.WORKLOADS[name]
        experiment = acmekit.Experiment(make_builder(work), NamedEnvironment(f"gymnax/{work['environment']}"), ENDLESS)
        seeds, options = work["seeds"], {"num_envs": work["num_envs"]}
    elif row.kind == "offline":
        from interface_jobs import EPISODE_STEPS, Noise, write_data_set

        data = write_data_set(folder / "episodes", 20, EPISODE_STEPS)
        experiment = acmekit.Experiment.from_preset(name, Noise, updates=ENDLESS, dataset=str(data))
    else:
        experiment = acmekit.Experiment.from_preset(name, row.task, steps=ENDLESS, **row.settings)

    def look(state: acmekit.RunState) -> None:
        if state.seed == 0:
            turns.look(seeds * state.step, state.learner_steps)

    options |= {"callbacks": look, "callback_every": row.period, "eval_episodes": 0, "progress": False}
    options |= {"stall_seconds": 3_600, "checkpoint_every": 0, "checkpoint_minutes": 60}
    if seeds == 1:
        acmekit.run(experiment, folder / "run", **options)
    else:
        acmekit.sweep(experiment, folder / "run", range(seeds), **options)


def train_baselines(library: str, name: str, row: Row, turns: Turns) -> None:
    import run_peer

    def look(local_names: dict[str, Any], _: object) -> bool:
        model = local_names["self"]
        if model.num_timesteps % row.period == 0:
            turns.look(model.num_timesteps, model._n_updates)
        return True

    if name.startswith("ppo"):
        run_peer.proximal(library, host_work(name), 0, look)
    else:
        run_peer.stable_baselines(library, name, host_work(name), 0, False, look)


def train_rejax(name: str, row: Row, turns: Turns) -> None:
    import jax
    import numpy as np
    from compiled_workloads import WORKLOADS
    from run_rejax import make_algorithm

    work = WORKLOADS[name]
    algorithm = make_algorithm(work | {"steps": row.period}).replace(eval_callback=lambda *_: ())
    init, train, keys = algorithm.init_state, lambda state: algorithm.train(train_state=state), jax.random.PRNGKey(0)
    if work["seeds"] > 1:
        init, train, keys = jax.vmap(init), jax.vmap(train), jax.random.split(keys, work["seeds"])
    # Through NumPy, which drops the weak types that would make the second call compile again.
    state = jax.tree.map(np.asarray, jax.jit(init)(keys))
    train = jax.jit(train, donate_argnums=0)
    for calls in range(1, ENDLESS):
        state, _ = train(state)
        turns.look(int(np.sum(np.asarray(state.global_step))), calls)


if __name__ == "__main__":
    library, name, folder = sys.argv[1:]
    if library == "acmekit":
        train_acmekit(name, ROWS[name], Path(folder), Turns(library))
    elif library == "rejax":
        train_rejax(name, ROWS[name], Turns(library))
    else:
        train_baselines(library, name, ROWS[name], Turns(library))
