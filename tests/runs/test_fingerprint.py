"""Which differences between two programs make them different code."""

import linecache
import sys
import types

import gymnasium
import pytest

from acmekit import references
from acmekit.runs.code.fingerprint import are_comparable, fingerprint

PRELUDE = "import argparse, collections, dataclasses, functools, os, gymnasium, jax, optax\nimport numpy as np\n"
# Each program defines `thing`, and is loaded once with each of the two values in place of its `?`.
DIFFERENT = {
    "constant": ("def thing(x): return x * ?", 1, 1.0),
    "operator": ("thing = [lambda x: x ? 2]", "+", "-"),
    "inner function": ("def thing():\n  def loss(x): return x ? 2\n  return loss", "+", "-"),
    "global": ("SIZES = [?]\ndef thing(): return SIZES", 1, 2),
    "helper": ("@jax.jit\ndef loss(x): return x * ?\nthing = lambda x: [loss(y) for y in x]", 1, 2),
    "closure": ("def make(name): return lambda: gymnasium.make(name)\nthing = make(?)", "'A-v0'", "'B-v0'"),
    "default": ("def thing(seed, width=?): return width", 1, 2),
    "partial": ("thing = functools.partial(gymnasium.make, 'CartPole-v1', max_episode_steps=?)", 1, None),
    "base class": ("class Base:\n  def pay(self): return ?\nclass thing(Base): pass", 1, 2),
    "class attribute": ("class thing:\n  length = ?\n  def reset(self): self.left = self.length", 1, 2),
    "static method": ("class thing:\n  @staticmethod\n  def pay(): return ?", 1, 2),
    "class method": ("class thing:\n  @classmethod\n  def pay(cls): return ?", 1, 2),
    "instance": ("class F:\n  def __call__(self, e): e.size = self.size\nthing = F()\nthing.size = ?", 1, 2),
    "argument": ("args = argparse.Namespace(g=?)\ndef thing(env): env.g = args.g", 1, 2),
    "array": ("MAP = np.arange(5000)\nMAP[2500] = ?\ndef thing(): return MAP.copy()", 1, 2),
    "library closure": ("ADAM = optax.adam(?)\ndef thing(g, s): return ADAM.update(g, s)", 0.1, 0.2),
    "record": ("@dataclasses.dataclass\nclass C:\n  n: int = ?\ndef thing(): return C()", 1, 2),
    "mapping": ("C = collections.UserDict(g=?)\ndef thing(): return C.get('g')", 1, 2),
    "built beforehand": ("env = gymnasium.make('Pendulum-v1', g=?)\nthing = lambda: env", 1, 2),
    "lambdas on one line": ("both = lambda: 'a', lambda: 'b'\nthing = both[?]", 0, 1),
    "after much data": ("BIG = [[0] * 10**5] * 99, np.broadcast_to(0, 10**11)\nthing = BIG, lambda: ?", 1, 2),
    "after a dead proxy": ("import weakref\nthing = weakref.proxy(lambda: 0), ?", 1, 2),
    "path": ("MAP = '/data/?/map.txt'\ndef thing(): return MAP", "a", "b"),
    "registered": ("gymnasium.register('Own-v0', lambda: ?)\ndef thing(): return gymnasium.make('Own-v0')", 1, 2),
}
SAME = {
    "comment": ("?\ndef thing():\n  ?\n  return {1, 'a', 'b'}, 'a' in {'a', 'c'}", "# One.", '"""Two."""\n'),
    "other function": ("def other(): return ?\ndef thing(): return 1", 1, 2),
    "rest of the line": ("thing = dict(seed=?, make=lambda: 1)['make']", 1, 2),
    "namesake of a parameter": ("seed = ?\ndef thing(seed): return seed", 1, 2),
    "own folder": ("HERE = os.path.dirname(__file__)\ndef thing(): return HERE, __file__  # ?", 1, 2),
    "cycle": ("def thing(): return other()\ndef other(): return thing(), LOCK\nLOCK = object()  # ?", 1, 2),
    "state of an environment": ("env = gymnasium.make('CartPole-v1')\nenv.reset(seed=?)\nthing = lambda: env", 1, 2),
}


def load(kind, source, folder, monkeypatch):
    """The `thing` of a program that is imported, run as a script, or run as a notebook's cell."""
    folder.mkdir()
    path = folder / "program.py"
    if kind == "notebook":
        monkeypatch.setitem(linecache.cache, str(path), (0, None, source.splitlines(keepends=True), str(path)))
    else:
        path.write_text(source)
    if kind == "module":
        monkeypatch.setattr(sys, "path", list(sys.path))
        return references.resolve(f"{path}:thing")
    module = types.ModuleType("__main__")
    module.__file__ = str(path)
    monkeypatch.setitem(sys.modules, "__main__", module)
    exec(compile(source, path, "exec"), vars(module))
    return module.thing


def count_digests(kind, program, values, tmp_path, monkeypatch):
    digests = set()
    for number, value in enumerate(values):
        source = PRELUDE + program.replace("?", str(value))
        digests.add(fingerprint(load(kind, source, tmp_path / str(number), monkeypatch)).digest)
    return len(digests)


@pytest.mark.stack
@pytest.mark.filterwarnings("ignore:.*Overriding environment")
@pytest.mark.parametrize("kind", ["module", "script", "notebook"])
@pytest.mark.parametrize("case", [*DIFFERENT, *SAME])
def test_only_the_code_and_its_values_change_a_fingerprint(case, kind, tmp_path, monkeypatch):
    program, *values = (DIFFERENT | SAME)[case]
    assert count_digests(kind, program, values, tmp_path, monkeypatch) == (2 if case in DIFFERENT else 1)


def test_only_the_flags_that_a_scripts_function_reads_count(tmp_path, monkeypatch):
    program = "args = argparse.Namespace(g=1, seed=?)\ndef thing(): return args.g"
    assert count_digests("script", program, [1, 2], tmp_path, monkeypatch) == 1


def test_a_modules_constant_counts_when_it_is_set_from_outside_and_its_state_does_not(tmp_path, monkeypatch):
    source = "G, CACHE, calls = 1, {}, 0\ndef thing():\n  global calls\n  calls += 1\n  CACHE[calls] = G"
    thing = load("module", source, tmp_path / "project", monkeypatch)
    before = fingerprint(thing)
    thing()
    assert fingerprint(thing) == before
    thing.__globals__["G"] = 2
    assert fingerprint(thing) != before


def test_a_hash_of_bytecode_is_not_compared_with_one_of_syntax():
    digest = fingerprint(load).digest
    assert are_comparable(digest, fingerprint(count_digests).digest)
    assert not are_comparable(digest, f"{sys.version_info.major}.{sys.version_info.minor}:46af4840b4f3a604")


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
