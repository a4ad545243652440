"""`acmekit doctor`. Libraries are tried in other processes, since a broken one may crash at import."""

import platform
import subprocess
import sys
from collections.abc import Iterator, Sequence
from importlib import metadata

from packaging.requirements import Requirement
from packaging.version import Version

from acmekit.system.libraries import installed_version

_TRIALS = {
    "JAX, Haiku and Acme": "import acmekit.builders, jax; jax.numpy.ones(2).sum(); print('on', jax.default_backend())",
    "Gymnasium": "import acmekit; acmekit.make_environment('CartPole-v1', 0).reset(); print('steps CartPole')",
    "Reverb": """
import numpy
from acmekit import replay
table = replay.Table("t", replay.selectors.Uniform(), replay.selectors.Fifo(), 1, replay.rate_limiters.MinSize(1))
with replay.Server([table]) as server:
    client = server.client()
    client.add_batch("t", {"x": numpy.ones(1)})
    next(client.dataset("t", 1))
print("stores and returns an item")
""",
}
_TRIAL_SECONDS = 120
_EXTRAS = {"envs": "ale-py", "ray": "ray"}
_FIRST_JAX_FOR_BLACKWELL = Version("0.6")  # Its wheels are built with CUDA 12.8.


def main(arguments: Sequence[str]) -> int:
    """Prints what works and what does not, and returns the exit status."""
    if arguments:
        print("usage: acmekit doctor\n\nChecks the Python, the library versions, and that JAX, Acme and Reverb work.")
        return 0 if arguments[0] in ("-h", "--help") else 2
    is_healthy = True
    for is_good, line in _findings():
        print(f"{'ok     ' if is_good else 'PROBLEM'} {line}", flush=True)
        is_healthy &= is_good
    if not is_healthy:
        print("\nInstall acmekit in a fresh environment, with: pip install .")
    return 0 if is_healthy else 1


def _findings() -> Iterator[tuple[bool, str]]:
    yield True, f"Python {platform.python_version()} on {platform.system()} {platform.machine()}"
    yield from _requirements()
    if installed_version("psutil"):
        yield True, _allowance()
    for name, code in _TRIALS.items():
        if name != "Reverb" or installed_version("dm-reverb"):
            yield _try(name, code)
        else:
            yield True, "Reverb is not installed, so runs have only the memory engine"
    jax = installed_version("jax")
    if jax and Version(jax) < _FIRST_JAX_FOR_BLACKWELL:
        yield True, f"JAX {jax} cannot drive Blackwell GPUs (RTX 50, B200); for those, use Python 3.10, or 3.12 and up"
    for extra, distribution in _EXTRAS.items():
        state = "installed" if installed_version(distribution) else "not installed"
        yield True, f"the optional '{extra}' extra is {state}"


def _allowance() -> str:
    from acmekit.system import allowance  # Not at the top: it needs psutil, which may be what is missing.

    return (
        f"this process may use {allowance.cores()} cores and {allowance.available_memory() / 2**30:,.1f} GiB of memory"
    )


def _requirements() -> Iterator[tuple[bool, str]]:
    if installed_version("acmekit") is None:
        yield False, "acmekit itself is not installed, so its requirements cannot be checked"
        return
    for requirement in map(Requirement, metadata.requires("acmekit") or ()):
        if requirement.marker is None or requirement.marker.evaluate({"extra": ""}):
            version = installed_version(requirement.name)
            if version is None or not requirement.specifier.contains(version, prereleases=True):
                yield False, f"{requirement.name} is {version or 'missing'}, but acmekit needs {requirement.specifier}"
            elif "==" in str(requirement.specifier):
                yield True, f"{requirement.name} {version}"


def _try(name: str, code: str) -> tuple[bool, str]:
    try:
        done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, timeout=_TRIAL_SECONDS)
    except subprocess.TimeoutExpired:
        return False, f"{name}: no answer within {_TRIAL_SECONDS} s"
    if done.returncode == 0:
        return True, f"{name}: {done.stdout.strip().splitlines()[-1]}"
    if done.returncode < 0:
        return False, f"{name}: crashed with signal {-done.returncode}, which mismatched versions can cause"
    causes = [line for line in done.stderr.splitlines() if "Error: " in line and not line.startswith(" ")]
    return False, f"{name}: {causes[-1] if causes else done.stderr.strip()[-300:]}"
