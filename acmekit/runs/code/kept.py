"""Imports the user's code from a run's `code/` folder, without disturbing this process's modules of the same names.

While that code is in use, its modules replace the caller's in `sys.modules`. Their source is the run's copy, but their
`__file__` is in the user's project, so that they find the data files beside them.
"""

import contextlib
import contextvars
import dataclasses
import functools
import importlib.abc
import importlib.machinery
import importlib.util
import sys
import threading
import warnings
from collections.abc import Iterator, Sequence
from pathlib import Path
from types import ModuleType
from typing import NamedTuple

import gymnasium
from gymnasium.envs.registration import EnvSpec

from acmekit import references
from acmekit.errors import UsageError
from acmekit.runs.code import imports, sources
from acmekit.runs.code.sources import SourceFile
from acmekit.runs.directory import RunDirectory

_lock = threading.RLock()
_in_use: contextvars.ContextVar["KeptCode | None"] = contextvars.ContextVar("kept_code", default=None)


class KeptFile(NamedTuple):
    """A file that a run references, with the modules that it imports."""

    original: str
    """Its path when the run was trained."""
    name: str
    """Its path under an import root."""
    copy_root: Path
    project_root: Path
    """The import root in the user's project, where that is now."""


Edit = tuple[str, object, object]
"""A file's name, with its hashes before and after a resume."""


def in_use() -> "KeptCode | None":
    """The code inside whose `using` block this thread is."""
    return _in_use.get()


def of_run(directory: RunDirectory, used: Sequence[SourceFile], later_edits: Sequence[Edit]) -> "KeptCode":
    """An importer of a run's copy of some files. Raises `UsageError` if one has been edited and has no copy.

    Args:
        directory: The run.
        used: The files, as the run's latest launch recorded them.
        later_edits: The edits that came after the weights that are to be played, and that are to be undone.
    """
    found = []
    for source in used:
        if not sources.is_users(source):
            continue
        copy_root = _copy_before(source, directory, later_edits)
        path = sources.locate(source, directory)
        if copy_root:
            if path is None or path.is_relative_to(directory.path / "code"):  # Its data files may still be there.
                path = Path(source["file"])
            root = imports.root_of(path, source["package"])
            found.append(KeptFile(source["file"], sources.name_of(source), copy_root, root))
        elif path and sources.is_edited(source, path):
            commit = f" (git commit {source['git_commit'][:12]})" if source["git_commit"] else ""
            raise UsageError(
                f"{path}, or a module that it imports, has changed since this run was trained, and the run has no "
                f"copy in code/.\nRestore it{commit}. To use it as it is, give the experiment to load_policy."
            )
    return _importer_of(tuple(dict.fromkeys(found)))


def _copy_before(source: SourceFile, directory: RunDirectory, later_edits: Sequence[Edit]) -> Path | None:
    """The folder with the version of a file, and of its imports, that was in use before these edits."""
    hashes = dict(source.get("files", {}))
    for file_name, old, new in reversed(later_edits):
        for name, digest in hashes.items():
            if (Path(name).name, digest) == (file_name, new):
                hashes[name] = str(old)
    if hashes == source.get("files", {}):
        folder = sources.copy_root(source, directory)
        return folder if folder and (folder / sources.name_of(source)).is_file() else None
    for folder in sorted(directory.path.glob("code/*")):  # That version may have imported other modules.
        held = [name for name in hashes if (folder / name).is_file()]
        if sources.name_of(source) in held and all(sources.file_hash(folder / name) == hashes[name] for name in held):
            return folder
    raise UsageError(
        f"these weights were trained with an earlier version of {source['file']}, of which the run has no copy.\n"
        "Use the latest weights, or give the experiment to load_policy."
    )


@functools.lru_cache(maxsize=256)
def _importer_of(files: tuple[KeptFile, ...]) -> "KeptCode":
    return KeptCode(files)


class KeptCode(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    """An importer of one version of the user's code. Each of its modules is run once, however often it is used."""

    def __init__(self, files: Sequence[KeptFile]) -> None:
        self._files = {file.original: file for file in files}
        self._places: dict[str, tuple[Path, Path]] = {}
        """The copy of each module or package, and its place in the project."""
        for file in files:
            for copy in sorted(file.copy_root.rglob("*")):
                name = copy.relative_to(file.copy_root)
                is_module = name.suffix == ".py" and name.stem != "__init__" and name.as_posix() != file.name
                if is_module or copy.is_dir():
                    self._places[imports.module_name(name)] = copy, file.project_root / name
        for file in files:
            place = file.copy_root / file.name, file.project_root / file.name
            self._places[references.file_module_name(place[1])] = place
            module = imports.module_name(Path(file.name))
            if "/" in file.name or not _is_a_library(module):  # A file given by its path may be called random.py.
                self._places.setdefault(module, place)
        self._modules: dict[str, ModuleType | None] = dict.fromkeys(self._places)
        self._registered: dict[str, EnvSpec] = {}
        self._is_importing = False

    def has(self, source: SourceFile) -> bool:
        """Whether the run has a copy of this file."""
        return source["file"] in self._files

    def reference(self, reference: str, source: SourceFile) -> str:
        """Points a recorded reference at the place in the project under which this importer serves the file."""
        file = self._files[source["file"]]
        if str(file.project_root) not in sys.path:  # For what is not copied, such as an extension module.
            sys.path.append(str(file.project_root))
        where, _, name = reference.rpartition(":")
        return f"{file.project_root / file.name}:{name}" if where.endswith(".py") else reference

    def copy_of(self, path: Path) -> Path:
        """The file that holds the source of the project's file at this path."""
        return self._places.get(references.file_module_name(path), (path,))[0]

    @contextlib.contextmanager
    def importing(self) -> Iterator[None]:
        """A block in which imports give these modules."""
        with _lock if self._files else contextlib.nullcontext():
            if self._is_importing or not self._files:
                yield
                return
            callers = _swap_modules(self._modules)
            sys.meta_path.insert(0, self)
            self._is_importing = True
            try:
                yield
            finally:
                self._is_importing = False
                sys.meta_path.remove(self)
                self._modules = _swap_modules(dict.fromkeys(self._modules) | callers)

    @contextlib.contextmanager
    def using(self) -> Iterator[None]:
        """A block in which imports, a run's references and Gymnasium's ids all lead to this code."""
        with self.importing(), self._own_environment_ids() if self._files else contextlib.nullcontext():
            token = _in_use.set(self)
            try:
                yield
            finally:
                _in_use.reset(token)

    @contextlib.contextmanager
    def _own_environment_ids(self) -> Iterator[None]:
        """A block in which Gymnasium's registry has this code's environments in place of the caller's."""
        registry = gymnasium.registry
        callers = dict(registry)
        for name, spec in callers.items():
            creator = getattr(spec.entry_point, "__qualname__", "")
            if creator.isidentifier() and self._defines(spec):  # By its name, the caller's class gives way to the copy.
                registry[name] = dataclasses.replace(spec, entry_point=f"{spec.entry_point.__module__}:{creator}")
        registry.update(self._registered)
        before = dict(registry)
        try:
            with warnings.catch_warnings():
                warnings.filterwarnings("ignore", ".*Overriding environment")  # The caller's is put back.
                yield
        finally:
            self._registered |= {name: spec for name, spec in registry.items() if spec is not before.get(name)}
            # A library that was first imported in the block will not register its ids again.
            for name in [name for name, spec in self._registered.items() if self._defines(spec)]:
                registry.pop(name, None)
            registry.update(callers)

    def _defines(self, spec: EnvSpec) -> bool:
        if isinstance(spec.entry_point, str):
            return spec.entry_point.partition(":")[0] in self._places
        return getattr(spec.entry_point, "__module__", None) in self._places

    def find_spec(
        self, name: str, path: Sequence[str] | None = None, target: ModuleType | None = None
    ) -> importlib.machinery.ModuleSpec | None:
        if name not in self._places:
            if name.partition(".")[0] in self._places:  # It is not copied, but becomes part of a package that is.
                self._modules[name] = None
            return None
        copy, place = self._places[name]
        if not place.exists():  # It may have been found under another import root.
            others = (finder.find_spec(name, path) for finder in sys.meta_path if not isinstance(finder, KeptCode))
            if (found := next(filter(None, others), None)) and found.origin:
                place = Path(found.origin).parent if copy.is_dir() else Path(found.origin)
        if copy.is_dir():
            copy, place = copy / "__init__.py", place / "__init__.py"
        folders = [str(place.parent)] if place.name == "__init__.py" else None
        spec = importlib.util.spec_from_file_location(name, place, loader=self, submodule_search_locations=folders)
        assert spec is not None
        spec.loader_state = copy
        return spec

    def exec_module(self, module: ModuleType) -> None:
        """Runs a module's copy. A namespace package has none."""
        assert module.__spec__ is not None
        copy = module.__spec__.loader_state
        if copy.is_file():
            exec(compile(copy.read_bytes(), copy, "exec", dont_inherit=True), vars(module))


def _is_a_library(name: str) -> bool:
    if name in sys.stdlib_module_names:
        return True
    spec = importlib.machinery.PathFinder.find_spec(name)
    return bool(spec and spec.origin and not references.is_users_file(spec.origin))


def _swap_modules(modules: dict[str, ModuleType | None]) -> dict[str, ModuleType | None]:
    """Puts these in `sys.modules`, and returns those that they replace. None stands for one that is not imported."""
    replaced = {name: sys.modules.pop(name, None) for name in modules}
    sys.modules.update({name: module for name, module in modules.items() if module is not None})
    return replaced
