"""Which nodes a run has, and which cores and devices each may use."""

import os

import jax

from acmekit.runs.options import RunOptions
from acmekit.system import allowance, compilation_cache, devices
from acmekit.training.context import RunContext

# NPROC sizes XLA's pool.
_THREAD_POOLS = ("NPROC", "OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS", "TF_NUM_INTRAOP_THREADS")
_MULTI_THREAD_FLAG = "--xla_cpu_multi_thread_eigen"


def has_evaluator(context: RunContext) -> bool:
    """Whether a node of its own makes the periodic evaluations. The learner makes the final one."""
    options = context.options
    is_wanted = options.eval_episodes > 0 and 0 < options.eval_every < context.experiment.max_num_actor_steps
    return is_wanted and options.launcher != "manual"


def has_replay_node(options: RunOptions) -> bool:
    """Whether replay has a process of its own. The memory engine is faster in a thread of the learner's."""
    return options.replay == "reverb"


def node_names(context: RunContext) -> list[str]:
    """The run's nodes, each before those that depend on it."""
    names = ["replay", "learner"] if has_replay_node(context.options) else ["learner"]
    names += [f"actor_{index}" for index in range(context.options.num_actors)]
    if has_evaluator(context):
        names.append("evaluator")
    return names


def actor_index(name: str) -> int:
    return int(name.removeprefix("actor_"))


def count_local_actors(options: RunOptions) -> int:
    """The actors that share the learner's host."""
    return 0 if options.ray_address else options.num_actors


def node_environment(name: str, local_actors: int) -> dict[str, str]:
    """The variables that keep the GPU for the learner, and leave it the cores that the actors do not need."""
    threads = max(1, allowance.cores() - local_actors) if name == "learner" else 1
    environment = {pool: os.environ.get(pool, str(threads)) for pool in _THREAD_POOLS}
    flags = os.environ.get("XLA_FLAGS", "")
    if environment["NPROC"] == "1" and _MULTI_THREAD_FLAG not in flags:
        # Or XLA would hand its matmuls to a pool of one thread, and wait each time for a core to be free for it.
        environment["XLA_FLAGS"] = f"{flags} {_MULTI_THREAD_FLAG}=false".strip()
    if name != "learner":
        environment |= {"JAX_PLATFORMS": "cpu", "CUDA_VISIBLE_DEVICES": ""}
    return environment


def prepare_process(name: str, local_actors: int = 0) -> None:
    """Sets this process up as a node. JAX may have been imported, but must not have computed anything yet."""
    os.environ.update(node_environment(name, local_actors))
    devices.share_the_gpu()
    devices.dispatch_synchronously()
    compilation_cache.repair_when_unreadable()
    if name != "learner":
        jax.config.update("jax_platforms", "cpu")
