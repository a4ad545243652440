"""Runs one node as a supervised process: its threads, its log, its stop, and the record of how it ended."""

import contextlib
import os
import sys
import threading
import time
import traceback
from collections.abc import Callable
from typing import Any, NoReturn

import jax
import psutil

from acmekit.errors import AcmekitError, FactoryError, UsageError, one_line
from acmekit.launch.experiment import Job
from acmekit.launch.monitor import logging_to_run
from acmekit.launch.nodes import actor, evaluator, learner, replay, shipping
from acmekit.launch.nodes.link import Finder, while_linked
from acmekit.launch.stopping import Stop, Stopped
from acmekit.replay.backend import load_reverb
from acmekit.runs import RunDirectory
from acmekit.runs.directory import LEARNER_LOCK

LAUNCH_FILE = "nodes/launch"
GRACE_SECONDS = 11.0
"""How long a node may take to stop, apart from a replay snapshot."""
_CLAIM_SECONDS = 300.0


def node_names(job: Job) -> list[str]:
    actors = [f"actor_{index}" for index in range(job.options.num_actors)]
    return ["replay", "learner", *actors, *["evaluator"] * learner.has_evaluator(job)]


def node_environment(name: str, local_actors: int) -> dict[str, str]:
    """Keeps the GPU for the learner, and leaves it the cores that the actors do not need."""
    threads = max(1, len(os.sched_getaffinity(0)) - local_actors) if name == "learner" else 1
    pools = ("NPROC", "OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS", "TF_NUM_INTRAOP_THREADS")
    sizes = {pool: os.environ.get(pool, str(threads)) for pool in pools}  # NPROC sizes XLA's pool.
    return sizes | ({} if name == "learner" else {"JAX_PLATFORMS": "cpu", "CUDA_VISIBLE_DEVICES": ""})


def confine(name: str, local_actors: int = 0) -> None:
    """Applies `node_environment` to a process that has imported JAX but not yet used it."""
    os.environ.update(node_environment(name, local_actors))
    if name != "learner":
        jax.config.update("jax_platforms", "cpu")


def identity(process: psutil.Process | None = None) -> dict[str, Any]:
    process = process or psutil.Process()
    return {"pid": process.pid, "created": process.create_time()}


def find_process(who: dict[str, Any]) -> psutil.Process | None:
    """The living process of an `identity`, and not one that has since been given its number."""
    with contextlib.suppress(psutil.Error, KeyError):
        process = psutil.Process(who["pid"])
        if abs(process.create_time() - who["created"]) < 2 and process.status() != psutil.STATUS_ZOMBIE:
            return process
    return None


def outcome_of(work: Callable[[], Any], stop: Stop) -> dict[str, Any]:
    """Does a node's work, and describes its end in plain values."""
    try:
        work()
    except Stopped:
        return {"signal": stop.signal_number}
    except BaseException as error:
        traceback.print_exc()
        if isinstance(error, AcmekitError) and not isinstance(error, FactoryError):
            return {"error": str(error), "kind": "refused" if isinstance(error, UsageError) else "fatal"}
        return {"error": f"{one_line(error)}\n{traceback.format_exc().rstrip()}", "kind": "crash"}
    return {}


def host(name: str, token: str, directory_path: str, packed: bytes) -> NoReturn:
    """The whole life of a node's process. It starts work once a supervisor has claimed the run with `token`."""
    stop, directory = Stop(), RunDirectory(directory_path)
    with stop.on_signals(), contextlib.suppress(Stopped):
        deadline = time.monotonic() + _CLAIM_SECONDS
        while (supervisor := directory.read(LAUNCH_FILE)).get("token") != token:
            if time.monotonic() > deadline:
                raise Stopped
            stop.sleep(0.05)
        with stop.protected():
            directory.write(f"nodes/{name}", identity(), durable=False)
            send_output_to(directory.log(name))
            enforce(stop, supervisor, lambda: bool(directory.read("nodes/saving")))
        with logging_to_run(directory):
            outcome = outcome_of(lambda: _work(name, packed, stop), stop)
        stop.is_protected = True
        directory.write(f"nodes/{name}", identity() | {"outcome": outcome}, durable=False)
        _leave()
    _leave()


def _work(name: str, packed: bytes, stop: Stop) -> None:
    with stop.protected():  # An exception in the middle of TensorFlow's import can abort the process.
        job = shipping.unpack(packed)
        confine(name, 0 if job.options.ray_address else job.options.num_actors)
        load_reverb()
    stop.check()
    finder = Finder.of(job.options, job.directory)
    if name == "replay":
        _serve(job, stop)
    elif name == "learner":
        with job.directory.lock(LEARNER_LOCK, patience=1.0):
            while_linked(finder, stop, lambda link: learner.learn(job, link, stop))
    elif name == "evaluator":
        while_linked(finder, stop, lambda link: evaluator.evaluate(job, link))
    else:
        while_linked(finder, stop, lambda link: actor.act(job, link, int(name.removeprefix("actor_"))))


def _serve(job: Job, stop: Stop) -> None:
    with stop.protected(), replay.serving(job):
        while not stop:
            time.sleep(0.1)
        # A signal to the whole job reaches the learner too, which needs the tables until it has saved.
        while find_process(job.directory.read("nodes/learner")):
            time.sleep(0.1)
        _leave()  # Stopping the server would wait five seconds for the other nodes' streams.


def send_output_to(path: os.PathLike[str]) -> None:
    with open(path, "ab") as log:
        for stream in (sys.stdout, sys.stderr):
            stream.flush()
        os.dup2(log.fileno(), 1)
        os.dup2(log.fileno(), 2)
    with contextlib.suppress(AttributeError):
        sys.stdout.reconfigure(line_buffering=True)  # type: ignore[union-attr]


def enforce(stop: Stop, owner: dict[str, Any], is_saving: Callable[[], bool] = lambda: False) -> None:
    """Stops this process and the owner's "helpers" when `owner` dies, and ends it if it outstays a request to stop."""

    def watch() -> None:
        while find_process(owner):
            if is_saving() and stop:
                stop.requested_at = time.monotonic()
            if stop.overdue(GRACE_SECONDS + 2):
                _leave(1)
            time.sleep(0.25)
        for helper in filter(None, map(find_process, owner.get("helpers", ()))):
            with contextlib.suppress(psutil.Error):
                helper.kill()
        stop.request()
        time.sleep(GRACE_SECONDS)
        _leave(1)

    threading.Thread(target=watch, name="acmekit-enforcer", daemon=True).start()


def _leave(status: int = 0) -> NoReturn:
    """Exits without waiting for threads that Reverb holds, and takes along what the environments have started."""
    with contextlib.suppress(OSError, ValueError):
        sys.stdout.flush()
        sys.stderr.flush()
    for child in psutil.Process().children(recursive=True):
        with contextlib.suppress(psutil.Error):
            child.kill()
    os._exit(status)
