"""The `acmekit` command. Each subcommand is a module with `main(arguments) -> exit status`.

Once loaded, the module `list` hides the built-in of that name in this file.
"""

import importlib
import io
import os
import signal
import sys
import traceback
from collections.abc import Sequence

import acmekit
from acmekit.errors import AcmekitError, UsageError, one_line, suggest

__all__ = ["main"]

COMMANDS = {
    "train": "train an agent on an environment",
    "resume": "continue a run from its latest checkpoint",
    "eval": "play episodes with a run's policy, and record a video",
    "tables": "show the replay tables that an agent would declare",
    "list": "show the agents and their presets",
    "check": "check in seconds that a builder keeps its contract",
    "serve": "run the replay node alone",
    "learn": "run the learner node alone",
    "act": "run one actor node alone",
    "doctor": "check the installation",
}


def main(arguments: Sequence[str] | None = None) -> int:
    """Runs a command and returns its exit status."""
    os.environ.setdefault("PYGAME_HIDE_SUPPORT_PROMPT", "1")
    try:
        return _dispatch([*(sys.argv[1:] if arguments is None else arguments)])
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
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    if isinstance(sys.stdout, io.TextIOWrapper):  # An ASCII locale must not turn the last line into an error.
        sys.stdout.reconfigure(errors="backslashreplace")
    sys.exit(main())


def _dispatch(arguments: Sequence[str]) -> int:
    if arguments and arguments[0] == "--version":
        print(f"acmekit {acmekit.__version__}")
        return 0
    if not arguments or arguments[0] in ("-h", "--help", "help"):
        commands = "\n".join(f"  {name:8}{summary}" for name, summary in COMMANDS.items())
        print(f"usage: acmekit COMMAND ...\n\n{commands}\n")
        print("Try: acmekit train dqn CartPole-v1, or add --help to a command.")
        return 0 if arguments else 2
    if arguments[0] not in COMMANDS:
        raise UsageError(f"unknown command {arguments[0]!r}. {suggest(arguments[0], COMMANDS, 'See acmekit --help.')}")
    try:
        command = importlib.import_module(f"acmekit.cli.{arguments[0]}")
    except (ImportError, AttributeError) as error:
        raise UsageError(f"a library does not load: {error}\nRun `acmekit doctor` to find the cause.") from error
    return command.main(arguments[1:])
