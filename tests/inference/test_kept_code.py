"""A trained policy is the code that trained it, whatever has become of the user's files."""

import importlib
import runpy
import shutil
import sys

import gymnasium
import jax.export
import numpy as np
import pytest

import acmekit
from acmekit import UsageError, references
from acmekit.cli import main

# The policy always takes `ACTION`, and an episode returns that times `PAY`, plus what the data file says.
FILES = {
    "agent.py": """
import jax.numpy as jnp
from acmekit.actors import Policy, PolicyOutput
from acmekit.builders import DQNBuilder

class Fixed(DQNBuilder):
    def make_policy(self, networks, environment_spec, evaluation=False):
        def step(params, state, inputs, key):
            import kept_choice
            return PolicyOutput(jnp.full(len(inputs.rank), kept_choice.ACTION, jnp.int32))
        return Policy(step)
""",
    "kept_choice.py": "ACTION = 1",
    "kept_tasks/__init__.py": "import gymnasium\ngymnasium.register('KeptPay-v0', 'kept_tasks.pay:Pay')",
    "kept_tasks/bonus.txt": "100",
    "kept_tasks/pay.py": """
import pathlib, gymnasium
PAY = 10

class Pay(gymnasium.Env):
    observation_space = action_space = gymnasium.spaces.Discrete(4)

    def reset(self, *, seed=None, options=None):
        return 0, {}

    def step(self, action):
        bonus = pathlib.Path(__file__).with_name("bonus.txt")
        return 0, float(action * PAY + (int(bonus.read_text()) if bonus.exists() else 0)), True, False, {}
""",
}
FLAGS = ["--eval-episodes", "0", "--hidden-sizes", "4", "--min-replay-size", "2", "--batch-size", "2"]


def forget():
    """Makes this process forget the project, as a new one would not know it."""
    gymnasium.registry.pop("KeptPay-v0", None)
    for name, module in list(sys.modules.items()):
        is_agent = name.startswith(references.FILE_MODULE) and module.__file__.endswith("/agent.py")
        if is_agent or name.startswith("kept_"):
            del sys.modules[name]


@pytest.fixture
def project(tmp_path, monkeypatch):
    for name, source in FILES.items():
        (tmp_path / "project" / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / "project" / name).write_text(source)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    monkeypatch.syspath_prepend(tmp_path / "project")
    yield tmp_path / "project"
    forget()


def train(project, name, *flags, steps=4):
    out = project.parent / name
    arguments = [f"{project}/agent.py:Fixed", "kept_tasks:KeptPay-v0", "--steps", str(steps), "--out", str(out)]
    assert main(["train", *arguments, *FLAGS, *flags]) == 0
    return out


def edit(project):
    (project / "kept_choice.py").write_text("ACTION = 2")
    (project / "kept_tasks/pay.py").write_text(FILES["kept_tasks/pay.py"].replace("PAY = 10", "PAY = 1000"))


def score(run, **options):
    return acmekit.evaluate(run, episodes=1, **options)["return_mean"]


def test_two_versions_act_side_by_side_and_the_callers_own_modules_stay(project, tmp_path, caplog):
    first = train(project, "first")
    edit(project)
    forget()
    second = train(project, "second")
    own, own_spec = importlib.import_module("kept_choice"), gymnasium.spec("KeptPay-v0")
    caplog.clear()

    policies = [acmekit.load_policy(first), acmekit.load_policy(second)]
    assert [policy(0) for policy in policies] == [policy.batch([0])[0] for policy in policies] == [1, 2]
    assert [score(first), score(second), score(first)] == [110, 2100, 110]
    assert acmekit.record(first, tmp_path / "set", episodes=1)["policy"]["return_mean"] == 110
    exported = jax.export.deserialize(bytearray(acmekit.export_policy(first)))
    assert exported.call(np.int32(0), np.float32(0), np.zeros(1, np.float32))[0] == 1
    assert sys.modules["kept_choice"] is own and gymnasium.spec("KeptPay-v0") is own_spec
    assert "changed" not in caplog.text
    edited = acmekit.Experiment.from_preset(f"{project}/agent.py:Fixed", "kept_tasks:KeptPay-v0", hidden_sizes=(4,))
    assert acmekit.load_policy(first, edited)(0) == 1

    shutil.rmtree(project)
    forget()
    assert score(first.rename(tmp_path / "moved")) == 10 and "KeptPay-v0" not in gymnasium.registry


def test_weights_from_before_a_resume_get_the_code_from_before_it(project):
    run = train(project, "run", "--keep-checkpoints", "9", "--checkpoint-every", "4")
    edit(project)
    forget()
    train(project, "run", "--resume", steps=8)
    assert (score(run, step=4), score(run)) == (110, 2100)


def test_a_run_keeps_what_its_process_had_loaded_and_not_a_later_edit(project):
    importlib.import_module("kept_choice")
    train(project, "first")
    edit(project)
    assert score(train(project, "second")) == 110


def test_edited_code_is_refused_where_the_run_has_no_copy(project):
    run = train(project, "run")
    shutil.rmtree(run / "code")
    assert score(run) == 110
    edit(project)
    with pytest.raises(UsageError, match="has no copy"):
        acmekit.load_policy(run)


def test_a_scripts_definitions_come_from_the_copy_too(project):
    script = FILES["agent.py"] + (
        "import acmekit, pathlib\nfrom acmekit.testing import Match\n"
        "acmekit.run(acmekit.Experiment(Fixed(), Match, 2), pathlib.Path(__file__).parent / 'run', eval_episodes=0)"
    )
    script = script.replace("Fixed()", "Fixed(Fixed.config_class(min_replay_size=1, batch_size=1))")
    (project / "train.py").write_text(script.replace("kept_choice.ACTION", "kept_choice.ACTION + 2"))
    runpy.run_path(str(project / "train.py"), run_name="__main__")
    (project / "train.py").write_text(script)
    edit(project)
    assert acmekit.load_policy(project / "run")(0) == 3


def test_weights_are_not_put_unasked_into_a_network_that_was_edited(tmp_path, capsys):
    source = "from acmekit.networks import make_dqn_networks\n"
    source += "def networks(spec):\n    return make_dqn_networks(spec, (4,), dueling=True)\n"
    (tmp_path / "edited.py").write_text(source)
    command = ["train", "dqn", "acmekit.testing:Match", "--steps", "4", "--eval-episodes", "0", "--out"]
    network = ["--network", f"{tmp_path}/edited.py:networks"]
    assert main([*command, str(tmp_path / "first"), *network]) == 0
    (tmp_path / "edited.py").write_text(source + "SLOPE = 2\n")
    command += [str(tmp_path / "second"), "--init-from", str(tmp_path / "first")]
    assert main(command) == 2 and "has changed since it made the networks" in capsys.readouterr().err
    assert main([*command, *network]) == 0
