import gc
import os
import tempfile

import hypothesis

# Most of a test's time is compilation, and many tests, in many processes, compile the same small programs.
os.environ.setdefault("JAX_COMPILATION_CACHE_DIR", os.path.join(tempfile.gettempdir(), f"acmekit-tests-{os.getuid()}"))
os.environ.setdefault("JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS", "0")
os.environ.setdefault("JAX_DISABLE_MOST_OPTIMIZATIONS", "1")
os.environ.setdefault("XLA_FLAGS", "--xla_cpu_parallel_codegen_split_count=1")  # The other core has its own test.
os.environ.setdefault("JAX_PLATFORMS", "cpu")
# TensorFlow 2.15 then looks for a Keras that is not installed, and so loads none. That is a fifth of a node's start.
os.environ.setdefault("TF_USE_LEGACY_KERAS", "1")
os.environ.setdefault("NPROC", "1")
os.environ.setdefault("OMP_NUM_THREADS", "1")
os.environ.pop("ACMEKIT_REPLAY_TOKEN", None)

# Tracing makes many small objects, and each full collection goes over all of JAX's and TensorFlow's too.
gc.set_threshold(100_000)

hypothesis.settings.register_profile("quick", derandomize=True, deadline=None, database=None, max_examples=40)
hypothesis.settings.load_profile("quick")
