"""The `acmekit` command. Each subcommand is a module with `main(arguments) -> exit status`.

Once loaded, the module `list` hides the built-in of that name in this file.
"""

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

import acmekit
from acmekit.errors import AcmekitError, UsageError, one_line, suggest

__all__ = ["main"]

COMMANDS = {
    "train": "train an agent on an environment",
    "resume": "continue a run from its latest checkpoint",
    "eval": "play episodes with a run's policy, and record a video",
    "status": "show what a run is doing, and what holds it back",
    "report": "write the curves of runs as one HTML page",
    "sweep": "train a grid of settings and seeds",
    "export": "write a run's policy as a file that needs only JAX",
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
