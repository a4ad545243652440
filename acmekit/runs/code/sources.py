"""The files that a run references: what it records of them, its copy of them, and where they are now."""

import hashlib
import os
import subprocess
from collections.abc import Iterator
from pathlib import Path
from types import ModuleType
from typing import TypedDict

from acmekit import ownership, references
from acmekit.runs.code import imports
from acmekit.runs.directory import RunDirectory
from acmekit.system import files


class _AnyFile(TypedDict):
    file: str
    sha256: str
    git_commit: str | None


class SourceFile(_AnyFile, total=False):
    """The file that defined a class or function, as it was at a run's latest launch.

    A file of which the run keeps no copy, such as an installed one, has only `file`, `sha256` and `git_commit`.
    """

    relative: str
    """Its path from the run directory."""
    package: str
    """The dotted name of its package, or "" if it is in none."""
    is_script: bool
    """Whether it was the program that started the run."""
    files: dict[str, str]
    """The hashes of it and of the user's modules that it imports, by their paths under an import root."""


def describe(module: ModuleType | None, directory: RunDirectory) -> SourceFile | None:
    """What a run records of a module's file. None if it has no file, or is acmekit's own."""
    name = getattr(module, "__file__", None)
    if module is None or name is None or not os.path.isfile(name) or ownership.is_our_file(name):
        return None
    path = Path(os.path.abspath(name))
    source = SourceFile(file=str(path), sha256=file_hash(path), git_commit=_git_commit(path.parent))
    if ownership.is_users_file(path):
        package = module.__package__ or ""
        source["relative"] = os.path.relpath(path.resolve(), directory.path.resolve())
        source["package"] = package
        source["is_script"] = references.is_script(module)
        needed = imports.sources_needed(path, package)
        source["files"] = {name: _hash(needed[name]) for name in sorted(needed)}
        source["sha256"] = source["files"][name_of(source)]
    return source


def _git_commit(folder: Path) -> str | None:
    command = ["git", "-C", str(folder), "rev-parse", "--verify", "--quiet", "HEAD"]
    try:
        return subprocess.run(command, capture_output=True, text=True, timeout=10, check=False).stdout.strip() or None
    except (OSError, subprocess.TimeoutExpired):
        return None


def file_hash(path: Path) -> str:
    return _hash(path.read_bytes())


def _hash(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()


def is_users(source: SourceFile) -> bool:
    """Whether a recorded file is the user's. One that the run has copied stays so, whatever is installed there now."""
    return "files" in source or ownership.is_users_file(source["file"])


def name_of(source: SourceFile) -> str:
    """The path of a user's file under its import root."""
    path = Path(source["file"])
    return path.relative_to(imports.root_of(path, source["package"])).as_posix()


def is_edited(source: SourceFile, path: Path) -> bool:
    """Whether the recorded file, which is now at this path, or a module beside it that it imports has changed."""
    hashes = {path: source["sha256"]}
    for name, digest in source.get("files", {}).items():
        hashes[imports.root_of(path, source["package"]) / name] = digest
    return any(file.is_file() and file_hash(file) != digest for file, digest in hashes.items())


def is_current(source: SourceFile, directory: RunDirectory) -> bool:
    """Whether the user's project still holds a recorded file, and its imports, as the run's copy has them."""
    if "files" not in source:
        return True
    path = locate(source, directory)
    if path is None or path.is_relative_to(directory.path / "code"):
        return False
    needed = imports.sources_needed(path, source["package"])
    return all(name in needed and _hash(needed[name]) == digest for name, digest in source["files"].items())


def copy_root(source: SourceFile, directory: RunDirectory) -> Path | None:
    """The folder with the run's copy of a file and its imports, if it keeps one. Each version has its own."""
    if "files" not in source:
        return None
    return directory.path / "code" / hashlib.sha256(repr(sorted(source["files"].items())).encode()).hexdigest()[:12]


def keep_copy(source: SourceFile, directory: RunDirectory) -> None:
    """Copies the user's file and its imports into the run."""
    if folder := copy_root(source, directory):
        for name, content in imports.sources_needed(Path(source["file"]), source["package"]).items():
            if not (folder / name).exists():
                (folder / name).parent.mkdir(parents=True, exist_ok=True)
                with files.atomic_write(folder / name, private=True) as file:  # It may hold a secret.
                    file.write(content)


def locate(source: SourceFile, directory: RunDirectory, name: str = "") -> Path | None:
    """Where a recorded file is now, or None if it is nowhere.

    It is looked for at the same place relative to the run, at its original path, by its hash in the folders above the
    run, and last in the run's copy. The first two may have been edited, but count only while they mention `name`.
    """
    original = Path(source["file"])
    nearby = [Path(os.path.normpath(directory.path.resolve() / source["relative"]))] if "relative" in source else []
    for path in (*nearby, original):
        if os.path.isfile(path) and (file_hash(path) == source["sha256"] or name.encode() in path.read_bytes()):
            return path
    for path in _places_above(directory, original):
        if os.path.isfile(path) and file_hash(path) == source["sha256"]:
            return path
    if folder := copy_root(source, directory):
        copy = folder / name_of(source)
        return copy if copy.is_file() else None
    return None


def _places_above(directory: RunDirectory, original: Path) -> Iterator[Path]:
    for folder in (directory.path, *directory.path.parents):
        for length in range(1, len(original.parts)):
            yield folder.joinpath(*original.parts[-length:])


def changed_files(old: SourceFile | None, new: SourceFile | None) -> list[tuple[Path, str, str]]:
    """The path, the old hash and the new hash of each file that both name and that has changed."""
    if old is None or new is None or Path(old["file"]).name != Path(new["file"]).name:
        return []
    changed = {Path(new["file"]): (old["sha256"], new["sha256"])}
    if "files" in old and "files" in new:
        root = imports.root_of(Path(new["file"]), new["package"])
        changed |= {root / name: (old["files"].get(name, now), now) for name, now in new["files"].items()}
    return [(path, before, now) for path, (before, now) in changed.items() if before != now]
