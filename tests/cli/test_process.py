"""The command as a process: its signals, its streams, its exit status, and what it keeps on the machine."""

import os
import signal
import subprocess
import sys
import warnings

import jax
import pytest
from helpers import MATCH, TINY_FLAGS, read, started, wait_until

from acmekit.cli import main
from acmekit.cli.commands import doctor
from acmekit.runs import RunDirectory
from acmekit.system import compilation_cache
from acmekit.system.stopping import Stop

FAULTY = """\
import sys
from acmekit.builders import DQNBuilder

class Leaving(DQNBuilder):
    def make_replay_tables(self, *arguments):
        sys.exit()

class Cut(DQNBuilder):
    def make_replay_tables(self, *arguments):
        raise BrokenPipeError(32, "Broken pipe")
"""


@pytest.mark.long
def test_a_closed_terminal_saves_the_run(tmp_path):
    command = ["train", "dqn", MATCH, *TINY_FLAGS, "--steps", "1e9", "--out", tmp_path]
    # The tests themselves may run under nohup.
    program = "import signal, acmekit.cli; signal.signal(signal.SIGHUP, signal.SIG_DFL); acmekit.cli.entry_point()"
    with started(*command, program=("-c", program)) as process:
        process.stdout.close()
        process.stderr.close()
        wait_until(lambda: read(tmp_path, "status").get("learner_steps") or process.poll())
        process.send_signal(signal.SIGHUP)
        assert process.wait() == 129
    summary = read(tmp_path, "summary")
    assert summary["status"] == "stopped"
    assert RunDirectory(tmp_path).checkpoints.latest().progress["actor_steps"] == summary["actor_steps"]


@pytest.mark.parametrize("is_ignored", [True, False])
def test_sighup_is_a_request_to_stop_unless_it_is_ignored(is_ignored):
    previous, stop = signal.signal(signal.SIGHUP, signal.SIG_IGN if is_ignored else lambda *_: None), Stop()
    try:
        with stop.on_signals():
            signal.raise_signal(signal.SIGHUP)
    finally:
        signal.signal(signal.SIGHUP, previous)
    assert bool(stop) != is_ignored


@pytest.mark.parametrize(("name", "cause", "line"), [("Leaving", "SystemExit", 6), ("Cut", "Broken pipe", 10)])
def test_an_exit_or_a_broken_pipe_in_the_users_code_is_a_failure_with_its_line(name, cause, line, tmp_path, capsys):
    (tmp_path / "faulty.py").write_text(FAULTY)
    assert main(["tables", f"{tmp_path}/faulty.py:{name}", MATCH]) == 1
    error = capsys.readouterr().err
    assert cause in error and f"faulty.py, line {line}" in error


def command_that(action):
    """The program of a process whose command is this expression."""
    return "-c", f"import os, signal, acmekit.cli as cli\ncli._dispatch = lambda *_: {action}\ncli.entry_point()"


@pytest.mark.parametrize(
    ("action", "status", "words"),
    [
        ("signal.raise_signal(signal.SIGTERM)", 143, ""),
        ("signal.raise_signal(signal.SIGSEGV)", -signal.SIGSEGV, "line 2 in <lambda>"),
        ("print(input())", 141, ""),
    ],
)
def test_a_signal_a_crash_and_a_reader_that_left_are_told_apart(action, status, words, tmp_path):
    with started(program=command_that(action), stdin=subprocess.PIPE, cwd=tmp_path) as process:
        process.stdout.close()
        os.write(process.stdin.fileno(), b"line\n")
        errors = process.stderr.read()
        assert process.wait() == status and (words in errors if words else not errors)


@pytest.mark.stack
def test_a_truncated_entry_of_the_compilation_cache_is_written_again_in_silence(tmp_path):
    code = """
import contextlib, acmekit.cli
with contextlib.suppress(SystemExit):
    acmekit.cli.entry_point()  # Sets the process up as for any command.
import glob, os, jax
def entry_after_compiling():
    jax.clear_caches()
    jax.jit(lambda x: x + 1)(1.0)
    (entry,) = glob.glob(os.environ["JAX_COMPILATION_CACHE_DIR"] + "/*-cache")
    return entry
os.truncate(entry_after_compiling(), 20)
assert os.path.getsize(entry_after_compiling()) > 20
"""
    environment = os.environ | {"JAX_COMPILATION_CACHE_DIR": str(tmp_path)}
    done = subprocess.run([sys.executable, "-c", code], env=environment, capture_output=True, text=True)
    assert done.returncode == 0 and "cache" not in done.stderr, done.stderr


def test_other_warnings_still_show():
    with warnings.catch_warnings():
        shown = []
        warnings.showwarning = lambda message, *_: shown.append(str(message))
        compilation_cache.repair_when_unreadable()
        warnings.warn("something else", stacklevel=1)
    assert shown == ["something else"]


def test_the_cache_drops_its_oldest_entries_and_no_other_files(tmp_path, monkeypatch):
    for age, name in enumerate(["here/new-cache", "there/middle-cache", "here/old-cache", "here/notes"]):
        (path := tmp_path / "acmekit" / name).parent.mkdir(parents=True, exist_ok=True)
        path.touch()
        os.truncate(path, 100 * 2**20)  # Sparse, so it takes no room.
        os.utime(path, (1000 - age, 1000 - age))
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.delenv("JAX_COMPILATION_CACHE_DIR")
    with started("--version") as process:
        assert process.wait() == 0
    assert {path.name for path in tmp_path.glob("acmekit/*/*")} == {"new-cache", "middle-cache", "notes"}


@pytest.mark.parametrize(("chosen", "expected"), [({}, "false"), ({"XLA_PYTHON_CLIENT_MEM_FRACTION": ".5"}, None)])
def test_gpu_memory_is_not_taken_in_advance_unless_the_user_has_chosen(chosen, expected, monkeypatch):
    monkeypatch.setattr(os, "environ", dict(chosen))
    assert main(["--version"]) == 0 and os.environ.get("XLA_PYTHON_CLIENT_PREALLOCATE") == expected


@pytest.mark.parametrize("command", [["eval", "--episodes", "1"], ["export"]])
def test_eval_and_export_leave_the_gpu_to_training(command, tmp_path, monkeypatch):
    monkeypatch.delenv("JAX_PLATFORMS")
    jax.config.update("jax_platforms", "")
    try:
        main([*command, str(tmp_path)])  # The choice comes before the run is read, so none is needed.
        assert jax.config.jax_platforms == "cpu"
    finally:
        jax.config.update("jax_platforms", "cpu")


@pytest.mark.parametrize(("version", "is_limited"), [("0.4.34", True), ("0.6.2", False)])
def test_doctor_says_which_jax_cannot_drive_blackwell(version, is_limited, monkeypatch, capsys):
    monkeypatch.setattr(doctor, "_TRIALS", {})
    monkeypatch.setattr(doctor, "installed_version", lambda name: version)
    main(["doctor"])
    assert ("Blackwell" in capsys.readouterr().out) == is_limited
