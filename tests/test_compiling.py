"""The compiler's options beside a GPU. The CPU's compiler takes them too, and so shows that this JAX knows them."""

import jax
import pytest

from acmekit import compiling

REPRODUCIBLE = "xla_gpu_exclude_nondeterministic_ops"


@pytest.fixture(autouse=True)
def beside_a_gpu(monkeypatch):
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")


@pytest.mark.stack
def test_a_training_loop_is_reproducible_unless_the_user_has_chosen(monkeypatch):
    options = compiling.options_for_loop()
    assert options == {REPRODUCIBLE: True} and jax.jit(lambda x: x + 1).lower(1).compile(options)(1) == 2
    monkeypatch.setenv("XLA_FLAGS", f"--{REPRODUCIBLE}=false")
    assert not compiling.options_for_loop()


@pytest.mark.stack
@pytest.mark.skipif(jax.__version_info__ < (0, 5), reason="this jit takes no options of the compiler")
def test_the_learner_the_policy_and_an_environment_are_reproducible():
    for keywords in (compiling.options_for_learning([]), compiling.options_for_acting(), compiling.options_for_gpu()):
        assert keywords["compiler_options"][REPRODUCIBLE]
