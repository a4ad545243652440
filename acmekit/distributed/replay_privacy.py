"""Whether a run's Reverb tables are seen by acmekit's code alone, so that it may store their items as it likes."""

from pathlib import Path

from acmekit.runs.options import Options
from acmekit.training.context import RunContext

_PACKAGE = Path(__file__).parents[1]
# The first makes the tables. The others are given the client, or an adder that holds it.
_METHODS_THAT_SEE_REPLAY = (
    "make_replay_tables",
    "make_adder",
    "write_fixed_data",
    "make_actor",
    "make_dataset_iterator",
    "make_learner",
    "make_second_iterator",
)


def packs_replay(context: RunContext) -> bool:
    """Whether the run's tables are packed: as its options say or, if they leave it open, where they are private."""
    return would_pack(context.experiment.builder, context.options, context.directory.has_snapshot())


def would_pack(builder: object, options: Options, has_snapshot: bool) -> bool:
    """`packs_replay`, for a run that need not exist."""
    return _is_private(builder, options, has_snapshot) if options.pack_replay is None else options.pack_replay


def _is_private(builder: object, options: Options, has_snapshot: bool) -> bool:
    """Whether no user's code can reach the run's tables: through its builder, its server or a snapshot."""
    is_open_to_others = options.launcher == "manual" or options.listen_all
    # A snapshot outlasts the run. Reverb's own tools may load it, or a later builder that reads it directly.
    has_snapshots = options.save_replay or has_snapshot
    return not (is_open_to_others or has_snapshots) and _keeps_replay_private(builder)


def _keeps_replay_private(builder: object) -> bool:
    """Whether acmekit wrote every method that sees replay, in this builder and in those that it wraps."""
    methods = [getattr(builder, name) for name in _METHODS_THAT_SEE_REPLAY if hasattr(builder, name)]
    if not all(_is_ours(method, builder) for method in methods):
        return False
    wrapped = getattr(builder, "builder", None)
    return wrapped is None or _keeps_replay_private(wrapped)


def _is_ours(method: object, builder: object) -> bool:
    # A method that is bound to another object would call that object's methods, which were not looked at.
    if getattr(method, "__self__", None) is not builder:
        return False
    # By its file, as a decorator copies `__module__`.
    code = getattr(method, "__code__", None)
    return code is not None and Path(code.co_filename).is_relative_to(_PACKAGE)
