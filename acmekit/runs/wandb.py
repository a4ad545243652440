"""Sends a run's charts to Weights & Biases."""

import contextlib
import uuid
from typing import Any

from acmekit.errors import UsageError
from acmekit.runs.directory import RunDirectory
from acmekit.runs.record import RunRecord


class WandbWriter:
    """A run of Weights & Biases with this run's settings, to which scalars are added.

    Online, a resumed launch continues it. The library cannot do that offline, so there each launch is a run of its own.
    The library's own variables, such as WANDB_MODE and WANDB_API_KEY, apply. Its files go into the run's `wandb/`.
    """

    def __init__(self, directory: RunDirectory) -> None:
        import wandb  # An extra, and slow to import.

        record = RunRecord.read(directory)
        entity, _, project = str(record.options.wandb).rpartition("/")
        settings = record.without_seed() | {"seed": record.seed}
        self._axis = "learner_steps" if record.offline else "actor_steps"
        try:
            # Two offline launches with one id would be uploaded over each other.
            is_offline = wandb.setup().settings.mode in ("offline", "dryrun")
            self._run: Any = wandb.init(
                entity=entity or None,
                project=project,
                id=uuid.uuid4().hex if is_offline else _lasting_id(directory),
                resume=None if is_offline else "allow",
                name="/".join(directory.path.parts[-2:]),
                group=record.options.name,
                config={name.replace("env_arg ", "env_arg."): value for name, value in settings.items()},
                dir=directory.path,
                reinit="create_new",  # A run that the user's script has opened stays as it is.
                # Its metadata has the command line, and with it any secret argument.
                settings=wandb.Settings(console="off", quiet=True, x_disable_meta=True),
            )
        except wandb.Error as error:
            raise UsageError(
                f"Weights & Biases did not start: {error}\n"
                "Run `wandb login`, or set WANDB_MODE=offline and upload the run later with `wandb sync`."
            ) from None
        # Not the library's own step, which may never go back, as a resumed run's steps and a late evaluation's do.
        self._run.define_metric("*", step_metric=self._axis)

    def add(self, step: int, scalars: dict[str, float]) -> None:
        self._run.log({self._axis: step, **scalars})

    def flush(self) -> None:
        """Nothing: the library's own process writes and uploads."""

    def close(self) -> None:
        """Waits for the rest to be written or uploaded."""
        self._run.finish()


def _lasting_id(directory: RunDirectory) -> str:
    """The run's id there. It lies among the metrics, so that a run which starts again without them gets another."""
    path = directory.path / "metrics" / ".wandb-id"
    path.parent.mkdir(exist_ok=True)
    with contextlib.suppress(FileExistsError), open(path, "x", encoding="ascii") as file:
        file.write(uuid.uuid4().hex)
    return path.read_text(encoding="ascii")
