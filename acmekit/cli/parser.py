"""An argument parser whose flags come from settings, and whose errors are ours."""

import argparse
import re
from collections.abc import Mapping, Sequence
from typing import Any, NoReturn

from acmekit import settings
from acmekit.cli import COMMANDS
from acmekit.errors import UsageError, suggest
from acmekit.settings import Field


class Parser(argparse.ArgumentParser):
    def __init__(self, command: str, epilog: str | None = None) -> None:
        description = COMMANDS[command][0].upper() + COMMANDS[command][1:] + "."
        super().__init__(f"acmekit {command}", None, description, epilog, allow_abbrev=False)
        self._negative_number_matcher = re.compile(r"^-[\d.]")  # So that -1e-3 is a value, not a flag.
        self._fields: dict[str, Field] = {}

    def error(self, message: str) -> NoReturn:
        raise UsageError(f"{message}.\nSee {self.prog} --help.")

    def add_settings(self, title: str, fields: Mapping[str, Field], defaults: Mapping[str, Any] | None = None) -> None:
        group = self.add_argument_group(title)
        for name, field in fields.items():
            if field.flag in self._option_string_actions:
                raise UsageError(f"the config field {name} clashes with acmekit's own {field.flag}.\nRename the field.")
            default = (defaults or {}).get(name, field.default)
            shown = " ".join(map(str, default)) if isinstance(default, tuple) else str(default).lower()
            options: dict[str, Any] = {"dest": name, "default": argparse.SUPPRESS}
            text = f"{field.metadata.get('help', '')} [{shown}]".replace("%", "%%")
            kinds = settings.alternatives(field.annotation)
            if bool in kinds:
                group.add_argument(field.flag, action="store_true", help=text, **options)
                group.add_argument(f"--no-{field.flag[2:]}", action="store_false", help=argparse.SUPPRESS, **options)
            else:
                several = "+" if any(map(settings.is_sequence, kinds)) else None
                group.add_argument(field.flag, nargs=several, metavar=_metavar(field), help=text, **options)
            self._fields[name] = field

    def parse(self, arguments: Sequence[str]) -> tuple[argparse.Namespace, dict[str, Any]]:
        """The arguments, and the settings among them that were given."""
        parsed, unknown = self.parse_known_args(self._normalised(arguments))
        if unknown:
            word = next((word for word in unknown if word.startswith("-")), unknown[0]).partition("=")[0]
            hint = suggest(word, self._option_string_actions, f"See {self.prog} --help.")
            raise UsageError(f"unknown {'setting' if word.startswith('-') else 'argument'} {word}. {hint}")
        given = {name: value for name, value in vars(parsed).items() if name in self._fields}
        text = {name: " ".join(value) if isinstance(value, list) else value for name, value in given.items()}
        return parsed, settings.parse_all(text, self._fields, "the command")

    def _normalised(self, arguments: Sequence[str]) -> list[str]:
        """Accepts `--batch_size`, and `--dueling false` or `--dueling=false` for `--no-dueling`."""
        switches = {field.flag for field in self._fields.values() if bool in settings.alternatives(field.annotation)}
        words: list[str] = []
        for argument in arguments:
            flag, equals, value = argument.partition("=")
            if flag.startswith("--"):
                flag = flag.replace("_", "-")
                words += (
                    [flag, value] if flag in switches and value.lower() in settings.TRUTH else [flag + equals + value]
                )
            else:
                words.append(argument)
            if len(words) > 1 and words[-2] in switches and words[-1].lower() in settings.TRUTH:
                words[-2:] = [words[-2] if settings.TRUTH[words[-1].lower()] else f"--no-{words[-2][2:]}"]
        return words


def _metavar(field: Field) -> str:
    kind = settings.alternatives(field.annotation)[0]
    choices = [part for part in getattr(kind, "__args__", ()) if isinstance(part, str)]
    return "|".join(choices) or {float: "X", str: "TEXT"}.get(kind, "N")
