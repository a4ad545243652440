"""The `acmekit` command."""

import contextlib
import importlib
import io
import os
import platform
import signal
import sys
import traceback
from collections.abc import Sequence
from pathlib import Path

from acmekit import settings
from acmekit._version import VERSION
from acmekit.cli.summaries import COMMANDS
from acmekit.errors import AcmekitError, UsageError, one_line, suggest

__all__ = ["main"]


def main(arguments: Sequence[str] | None = None) -> int:
    """Runs a command and returns its exit status."""
    os.environ.setdefault("PYGAME_HIDE_SUPPORT_PROMPT", "1")
    try:
        with settings.on_the_command_line():
            return _dispatch(list(sys.argv[1:] if arguments is None else arguments))
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
    except SystemExit as exit_:
        return exit_.code if isinstance(exit_.code, int) else int(exit_.code is not None)
    except BrokenPipeError:
        return 128 + signal.SIGPIPE
    except Exception as error:
        if os.environ.get("ACMEKIT_TRACEBACK"):
            traceback.print_exc()
        is_ours = isinstance(error, AcmekitError)
        message = str(error) if is_ours else f"{one_line(error)}\nSet ACMEKIT_TRACEBACK=1 to see the traceback."
        print("error: " + message.replace("\n", "\n       "), file=sys.stderr)
        return getattr(error, "exit_status", 1)


def entry_point() -> None:
    """Runs the command of this process's arguments, and exits."""
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    keep_compiled_code()
    if isinstance(sys.stdout, io.TextIOWrapper):  # An ASCII locale must not turn the last line into an error.
        sys.stdout.reconfigure(errors="backslashreplace")
    sys.exit(main())


def keep_compiled_code() -> None:
    """Turns JAX's persistent cache on, unless the user has chosen. The code suits one CPU, so each host has its own."""
    folder = Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "acmekit", platform.node())
    if not {"JAX_COMPILATION_CACHE_DIR", "JAX_ENABLE_COMPILATION_CACHE"} & os.environ.keys() and folder.is_absolute():
        with contextlib.suppress(OSError):
            folder.mkdir(mode=0o700, parents=True, exist_ok=True)
            os.environ["JAX_COMPILATION_CACHE_DIR"] = str(folder)
            os.environ.setdefault("JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS", "0.05")


def _dispatch(arguments: Sequence[str]) -> int:
    if arguments and arguments[0] == "--version":
        print(f"acmekit {VERSION}")
        return 0
    if not arguments or arguments[0] in ("-h", "--help", "help"):
        commands = "\n".join(f"  {name:8}{summary}" for name, summary in COMMANDS.items())
        print(f"usage: acmekit COMMAND ...\n\n{commands}\n")
        print("Try: acmekit train dqn CartPole-v1, or add --help to a command.")
        return 0 if arguments else 2
    if arguments[0] not in COMMANDS:
        raise UsageError(f"unknown command {arguments[0]!r}. {suggest(arguments[0], COMMANDS, 'See acmekit --help.')}")
    try:
        command = importlib.import_module(f"acmekit.cli.commands.{arguments[0]}")
    except (ImportError, AttributeError) as error:
        raise UsageError(f"a library does not load: {error}\nRun `acmekit doctor` to find the cause.") from error
    return command.main(arguments[1:])
