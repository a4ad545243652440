"""Tells which arguments of an environment or a wrapper must not leave the machine."""

import dataclasses
import re

from acmekit.runs.identity import Identity

WITHHELD = "(withheld)"
_SECRET_NAME = re.compile(
    r"(?i)(key|token|auth|pass|pwd)(?![a-z])|secret|passw|passphrase|credential|cookie|licen[cs]e"
)
_PASSWORD_IN_URL = re.compile(r"://[^/\s]+@|://\S*[?&]\S*=")


def without_secrets(identity: Identity) -> Identity:
    """An identity that others may read, as anyone who can reach replay can."""
    arguments = {
        name: WITHHELD if looks_secret({name: value}) else value
        for name, value in identity.environment_arguments.items()
    }
    return dataclasses.replace(
        identity,
        environment_arguments=arguments,
        wrappers=[_without_secret_arguments(call) for call in identity.wrappers],
        networks=identity.networks and _without_secret_arguments(identity.networks),
        eval_environment=None,
        changes=[],
    )


def _without_secret_arguments(call: str) -> str:
    name, _, arguments = call.partition("(")
    has_secret = _SECRET_NAME.search(arguments) or _PASSWORD_IN_URL.search(arguments)
    return name + WITHHELD if has_secret else call


def looks_secret(value: object) -> bool:
    """Whether a value holds a name such as `api_key`, or a URL with a password."""
    if isinstance(value, dict):
        return any(_SECRET_NAME.search(name) or looks_secret(inner) for name, inner in value.items())
    if isinstance(value, list):
        return any(map(looks_secret, value))
    return isinstance(value, str) and bool(_PASSWORD_IN_URL.search(value))
