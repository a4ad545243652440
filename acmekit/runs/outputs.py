"""Files that are written for the user, such as reports, which must not replace those of a run."""

from pathlib import Path

from acmekit.errors import UsageError
from acmekit.runs import files
from acmekit.runs.directory import run_that_owns


def write_output(name: str | Path, content: bytes) -> Path:
    """Writes a file whole or not at all, making its folder if need be, and returns its absolute path."""
    path = Path(name).expanduser().absolute()
    if run := run_that_owns(path):
        raise UsageError(f"{path} is among the files of the run in {run}.\nChoose another path.")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        files.write_atomically(path, content)
    except OSError as error:
        raise UsageError(f"cannot write {path}: {error.strerror}.\nChoose another path.") from None
    return path


def require_ending(name: str, flag: str, *endings: str) -> None:
    """Refuses a file name, given for `flag`, with none of these endings, so a slip overwrites no other kind of file."""
    if not name.lower().endswith(endings):
        raise UsageError(f"{flag} must name a file that ends in {' or '.join(endings)}, but it is {name!r}.")
