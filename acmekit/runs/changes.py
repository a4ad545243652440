"""What differs between two launches of one run: the warnings about it, and the history in config.json."""

import dataclasses
import logging

from acmekit.runs.code import sources
from acmekit.runs.config import Change, RunConfig
from acmekit.runs.identity import Aspect, Difference, Identity

_log = logging.getLogger(__name__)


def warn_of_changed_code(saved: RunConfig, now: RunConfig) -> None:
    """Warns of each of the user's files that has changed, and of code that differs though its files do not."""
    sentences = []
    differing = [change.name for change in Identity.of(saved).differences(Identity.of(now), Aspect.CODE)]
    for role, record in now.code().items():
        paths = [path for path, _, _ in sources.changed_files(_source(saved, role), record.source)]
        sentences += [f"{path} has changed since this run was trained" for path in paths]
        if not paths and f"{role}_code" in differing:
            sentences.append(f"the code of the {role}, or a value that it uses, has changed since this run was trained")
    for sentence in dict.fromkeys(sentences):
        _log.warning(sentence)


def edited_files(saved: RunConfig, now: RunConfig) -> list[Difference]:
    """The name and both hashes of each of the user's files that has changed."""
    found = []
    for role, record in now.code().items():
        changed = sources.changed_files(_source(saved, role), record.source)
        found += [Difference(path.name, old, new) for path, old, new in changed]
    return list(dict.fromkeys(found))


def _source(config: RunConfig, role: str) -> sources.SourceFile | None:
    record = config.code().get(role)  # The other launch may have had more wrappers.
    return record.source if record else None


def extended(history: list[Change], differences: list[Difference], actor_steps: int) -> list[Change]:
    """A history with the differences of a launch that goes on from `actor_steps`.

    Earlier changes at that step or later have left no trace in the weights, so they merge with these or cancel out.
    """
    if not actor_steps:
        return []
    pending = {change.name: change for change in history if change.actor_steps >= actor_steps}
    for name, old, new in differences:
        pending[name] = Change(actor_steps, name, pending[name].old if name in pending else old, new)
    lasting = [change for change in history if change.actor_steps < actor_steps]
    merged = [dataclasses.replace(change, actor_steps=actor_steps) for change in pending.values()]
    return lasting + [change for change in merged if change.old != change.new]
