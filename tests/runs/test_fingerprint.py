"""Which differences between two programs make them different code."""

import sys

import gymnasium
import pytest

from acmekit import references
from acmekit.runs.code.fingerprint import fingerprint

PRELUDE = "import argparse, collections, dataclasses, functools, gymnasium, jax, optax\nimport numpy as np\n"
# Each program defines `thing`, and is loaded once with each of the two values in place of its `?`.
DIFFERENT = {
    "constant": ("def thing(x): return x * ?", 1, 1.0),
    "inner function": ("def thing():\n  def loss(x): return x ? 2\n  return loss", "+", "-"),
    "global": ("SIZES = [?]\ndef thing(): return SIZES", 1, 2),
    "helper": ("@jax.jit\ndef loss(x): return x * ?\nthing = lambda x: [loss(y) for y in x]", 1, 2),
    "closure": ("def make(name): return lambda: gymnasium.make(name)\nthing = make(?)", "'A-v0'", "'B-v0'"),
    "default": ("def thing(seed, width=?): return width", 1, 2),
    "partial": ("thing = functools.partial(gymnasium.make, 'CartPole-v1', max_episode_steps=?)", 1, 2),
    "base class": ("class Base:\n  def pay(self): return ?\nclass thing(Base): pass", 1, 2),
    "class attribute": ("class thing:\n  length = ?\n  def reset(self): self.left = self.length", 1, 2),
    "instance": ("class F:\n  def __call__(self, e): e.size = self.size\nthing = F()\nthing.size = ?", 1, 2),
    "argument": ("args = argparse.Namespace(g=?)\ndef thing(env): env.g = args.g", 1, 2),
    "array": ("MAP = np.arange(5000)\nMAP[2500] = ?\ndef thing(): return MAP", 1, 2),
    "library closure": ("ADAM = optax.adam(?)\ndef thing(g, s): return ADAM.update(g, s)", 0.1, 0.2),
    "record": ("@dataclasses.dataclass\nclass C:\n  n: int = ?\ndef thing(): return C()", 1, 2),
    "keyword": ("def thing(f): return f(?=1)", "width", "depth"),
    "starting value": ("class thing:\n  fuel = ?\n  def step(self): self.fuel -= 1", 1, 2),
    "namesake of a tally": (
        "C = argparse.Namespace(fuel=?)\nclass thing:\n  def step(self, c=C): self.fuel -= 1",
        1,
        2,
    ),
    "config class": ("class C:\n  g = ?\ndef thing(env): env.unwrapped.g = C.g", 1, 2),
    "other mapping": ("C = collections.UserDict(g=?)\ndef thing(): return dict(**C)", 1, 2),
    "changed keywords": ("K = {'g': ?}\ndef thing(seed):\n  K['seed'] = seed\n  return dict(**K)", 1, 2),
    "built beforehand": ("env = gymnasium.make('Pendulum-v1', g=?)\nthing = lambda: env", 1, 2),
    "gradient": ("thing = jax.custom_vjp(lambda x: x)\nthing.defvjp(lambda x: (x, 0), lambda _, g: g * ?)", 1, 2),
    "not a seed": ("SEED_COST = ?\ndef thing(): return SEED_COST", 1, 2),
    "not a place": ("thing = functools.partial(print, output_activation='?')", "tanh", "relu"),
    "after much data": ("BIG = [[0] * 10**5] * 99, np.broadcast_to(0, 10**11)\nthing = BIG, lambda: ?", 1, 2),
    "after a dead proxy": ("import weakref\nthing = weakref.proxy(lambda: 0), ?", 1, 2),
    "path": ("def thing(): return '/data/?/map.txt'", "a", "b"),
    "registered": ("gymnasium.register('Own-v0', lambda: ?)\ndef thing(): return gymnasium.make('Own-v0')", 1, 2),
}
SAME = {
    "comment": ("?\ndef thing():\n  ?\n  return {1, 'a', 'b'}, 'a' in {'a', 'c'}", "# One.", '"""Two."""\n'),
    "other function": ("def other(): return ?\ndef thing(): return 1", 1, 2),
    "seed": ("SEED = ?\ndef f(seed): return SEED\nthing = functools.partial(f, seed=?), lambda seed=?: seed", 1, 2),
    "record's seed": ("@dataclasses.dataclass\nclass C:\n  seed: int = ?\nthing = C()", 1, 2),
    "other argument": ("args = argparse.Namespace(g=1, out='?')\ndef thing(): return args.g", 1, 2),
    "other key": ("CONFIG = {'g': 1, 'out': '?'}\ndef thing(): return CONFIG['g']", 1, 2),
    "get": ("CONFIG = {'g': 1, 'h': ?}\ndef thing(): return CONFIG.get('g')", 1, 2),
    "positional seed": ("def f(name, seed): pass\nthing = functools.partial(f, 'a', ?)", 1, 2),
    "output": ("def make(run_name, args): return lambda: (run_name, args)\nthing = make('?', {'out': '?'})", 1, 2),
    "inner class": ("?\ndef thing():\n  class Net: 'A.'\n  return Net", "", "\n"),
    "counter": ("calls = ?\ndef thing():\n  global calls\n  calls += 1", 1, 2),
    "log": ("LOG, N = [?], [?]\ndef thing(x):\n  LOG.append(x)\n  N[0] += 1\n  return len(LOG)", 1, 2),
    "class state": ("class thing:\n  alive = ?\n  def __init__(self): type(self).alive += 1", 1, 2),
    "own state": ("class F:\n  def __call__(self): self.calls += 1\nthing = F()\nthing.calls = ?", 1, 2),
    "shared object": ("class E:\n  def reset(self): self.cue = 0\nenv = E()\nenv.cue = ?\nthing = lambda: env", 1, 2),
    "shared list": ("class thing:\n  made = [?]\n  def __init__(self): self.made.append(1)", 1, 2),
    "own folder": ("import os\nHERE = os.path.dirname(__file__)\ndef thing(): return HERE, __file__  # ?", 1, 2),
    "cycle": ("def thing(): return other()\ndef other(): return thing(), LOCK\nLOCK = object()  # ?", 1, 2),
}


@pytest.mark.filterwarnings("ignore:.*Overriding environment")
@pytest.mark.parametrize("case", [*DIFFERENT, *SAME])
def test_only_what_the_code_does_changes_its_fingerprint(case, tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    program, *values = (DIFFERENT | SAME)[case]
    digests = set()
    for number, value in enumerate(values):
        (path := tmp_path / str(number) / "code.py").parent.mkdir()
        path.write_text(PRELUDE + program.replace("?", str(value)))
        digests.add(fingerprint(references.resolve(f"{path}:thing")).digest)
    assert len(digests) == (2 if case in DIFFERENT else 1)


def test_the_path_before_a_registered_id_does_not_count(monkeypatch):
    monkeypatch.setitem(gymnasium.registry, "Own-v3", gymnasium.envs.registration.EnvSpec("Own-v3", lambda: 0))
    assert fingerprint("/a/task.py:Own-v3") == fingerprint("/moved/task.py:Own-v3")


@pytest.mark.parametrize("use", ["import {0}\ndef thing(): return {0}.scale()", "def thing():\n  import {0}"])
def test_an_edit_to_an_imported_module_changes_it(use, tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    digests = []
    for number, scale in enumerate(["1", "1  # The same.", "2"]):
        (folder := tmp_path / str(number)).mkdir()
        (folder / "own_scale.py").write_text(f"def scale(): return {scale}")
        (folder / "code.py").write_text(use.format("own_scale"))
        with monkeypatch.context() as patch:
            patch.syspath_prepend(folder)
            digests.append(fingerprint(references.resolve(f"{folder}/code.py:thing")).digest)
        sys.modules.pop("own_scale", None)
    assert digests[0] == digests[1] != digests[2]
