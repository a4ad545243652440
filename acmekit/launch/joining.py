"""What the learner tells actors of its run, and how an actor that was started by hand matches it."""

import json
import logging
from collections.abc import Mapping

from acmekit import privacy
from acmekit.errors import UsageError
from acmekit.runs.identity import Aspect, Identity

_log = logging.getLogger(__name__)

_SAME_COMMAND = "Give `act` the AGENT and ENV that `learn` was given."


def environment_arguments(
    learners: Mapping[str, object], given: Mapping[str, object], own: Mapping[str, object]
) -> dict[str, object]:
    """The arguments of an actor's environment.

    Args:
        learners: Those of the learner's, of which some may be tags in place of text.
        given: The actor's --env-arg, which must agree with them.
        own: The actor's --own-env-arg, which may differ.
    """
    for name, value in given.items():
        theirs, mine = privacy.shareable(learners.get(name)), privacy.shareable(_as_recorded(value))
        if name in own or (name in learners and theirs == mine):
            continue
        if name in learners:
            difference = f"{name}={theirs!r}, but this actor's has {name}={mine!r}"
        else:
            difference = f"no argument {name}, but this actor's has {name}={mine!r}"
        raise UsageError(
            f"the learner's environment has {difference}.\n"
            "Leave it out, or give it as --own-env-arg if it is meant to differ on this machine, as a port may."
        )
    arguments = {**learners, **given, **own}
    for name, value in arguments.items():
        if isinstance(value, str) and privacy.TAG.fullmatch(value):
            raise UsageError(
                f"the learner's environment has the argument {name}, which is not sent as it may be a secret.\n"
                f"Give it with --env-arg {name}=VALUE, or use --run DIR."
            )
    return arguments


def _as_recorded(value: object) -> object:
    return json.loads(json.dumps(value, default=repr))


def require_same_environment(learner: Identity, name: str) -> None:
    """Refuses an actor's environment, given by its short name, if the learner has another."""
    theirs = learner.environment or learner.environment_function
    if learner.environment is None:  # One function has several spellings.
        is_other = theirs is not None and theirs.rpartition(":")[2] != name.rpartition(":")[2]
    else:
        is_other = theirs != name
    if is_other:
        raise UsageError(f"the learner trains on {theirs}, not on {name}.\n{_SAME_COMMAND}")


def require_same_run(learner: Identity, actor: Identity) -> None:
    """Refuses an actor with another agent, or other specs, wrappers or code, and warns of what cannot be compared."""
    if learner.differences(actor, Aspect.AGENT, Aspect.SPECS):
        raise UsageError(
            f"the learner trains {learner.agent} on the specs {learner.specs}, which this actor does not.\n"
            f"{_SAME_COMMAND}"
        )
    if actor.wrappers != learner.wrappers:
        raise UsageError(
            f"the learner's environment has the wrappers {learner.wrappers}, but this actor's has "
            f"{actor.wrappers}.\nGive `act` the same --wrapper flags, or use --run DIR."
        )
    differing = [change.name.removesuffix("_code") for change in learner.differences(actor, Aspect.CODE)]
    for role in differing:
        if role == "eval_environment":
            continue
        # A learner that a script started may have what no command line can name.
        is_from_python = role == "networks" or learner.environment is None
        if not is_from_python and learner.file_hashes[role] != actor.file_hashes[role]:
            raise UsageError(
                f"the code of this actor's {role} is not the learner's.\n"
                "Give both the same files, or start `learn` again after an edit."
            )
        _log.warning(f"this actor's {role} may not be the learner's: the code, or a value that it uses, differs")
