"""An actor that is started by hand, and the status that it gets from the learner."""

import pytest

from acmekit import UsageError
from acmekit.cli.commands.act import read_actor_request
from acmekit.cli.request import make_parser, read_request
from acmekit.config import recording
from acmekit.launch import joining
from acmekit.launch.control import messages
from acmekit.launch.runner import prepare

TASKS = """
from acmekit.testing import Corridor

def make(length, port=0, api_key=None):
    return Corridor(length)

def other(length):
    return Corridor(length)
"""
ADDRESS = ["--address", "localhost:1"]  # Nothing connects to it.


@pytest.fixture
def join(tmp_path):
    """A function that gives the environment's arguments of an actor, once it has had the learner's status."""
    for folder, text in [("learner", TASKS), ("actor", TASKS), ("edited", TASKS.replace("(length)\n", "(3)\n"))]:
        (tmp_path / folder).mkdir()
        (tmp_path / folder / "task.py").write_text(text)
    arguments = ["--env-arg=length=3", "--env-arg=port=1", "--env-arg=api_key=hush"]
    request = read_request(make_parser("learn"), ["dqn", f"{tmp_path}/learner/task.py:make", *arguments])
    context = prepare(request.experiment, tmp_path, False, {"launcher": "manual"})
    record = recording.describe(context.experiment, context.options, context.spaces, context.directory)
    context.directory.write("config", record.to_json())
    sent = messages.encode(messages.RunStatus(record.shareable(), 0, {}, {}, False))
    assert b"hush" not in sent

    def join(*flags, environment="actor/task.py:make"):
        actor = read_actor_request(["dqn", f"{tmp_path}/{environment}", *flags])
        return joining.join(actor, messages.decode_status(sent).record).experiment.environment_factory.arguments

    return join


def test_an_actor_takes_the_learners_environment_arguments(join, tmp_path):
    assert join("--run", str(tmp_path)) == {"length": 3, "port": 1, "api_key": "hush"}
    flags = ["--own-env-arg=api_key=mine", "--env-arg=length=3", "--own-env-arg=port=2"]
    assert join(*ADDRESS, *flags) == {"length": 3, "port": 2, "api_key": "mine"}


@pytest.mark.parametrize(
    ("environment", "flags", "message"),
    [
        ("actor/task.py:make", [], "api_key, which is not sent"),
        ("actor/task.py:make", ["--env-arg=port=2"], "(?s)has port=1, but this actor's has port=2.*--own-env-arg"),
        ("actor/task.py:make", ["--env-arg=api_key=other"], "has api_key='text-.*has api_key='text-"),
        ("actor/task.py:make", ["--env-arg=wind=2"], "has no argument wind"),
        ("actor/task.py:make", ["--env-arg=api_key=hush", "--wrapper=gymnasium:Wrapper"], "the same --wrapper"),
        ("actor/task.py:other", [], "trains on task.py:make, not on task.py:other"),
        ("edited/task.py:make", ["--env-arg=api_key=hush"], "environment is not the learner's"),
    ],
)
def test_an_actor_with_another_environment_is_refused(join, environment, flags, message):
    with pytest.raises(UsageError, match=message):
        join(*ADDRESS, *flags, environment=environment)
