"""A run's checkpoints: which to resume from, how one is written, and which are kept."""

import os
import re
import shutil
import uuid
from collections.abc import Callable, Collection, Mapping
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TypedDict, cast

from nemo_like_aligner.common import UserError, files
from nemo_like_aligner.common.files import RESUME_DIRECTORY, create_format_header, read_format_header
from nemo_like_aligner.core import CheckpointInfo, Metrics
from nemo_like_aligner.distributed.context import DistributedContext
from nemo_like_aligner.training.config import ExperimentConfig

RECORD_FILE = f"{RESUME_DIRECTORY}/run.json"
RUN_ID_FILE = "run_id.json"
NEW_RUN_HINT = "to start a new run, change exp_manager.explicit_log_dir"


class CheckpointRecord(TypedDict):
    run_id: str | None
    step: int
    identity: dict[str, str]  # what a resumed run must have in common with the saved one
    metrics: Metrics
    origin: str | None  # exp_manager.resume_from_checkpoint


class CheckpointManager:
    """Maintains `checkpoints/step_N` for each checkpoint that is kept, and `checkpoints/hf` for the last model."""

    def __init__(self, config: ExperimentConfig, distributed: DistributedContext, identity: Mapping[str, str]) -> None:
        self.config, self._distributed, self._run_on_rank_zero = config, distributed, distributed.run_on_rank_zero
        self.directory = config.log_directory / "checkpoints"
        self.model_directory, source = self.directory / "hf", config.checkpointing.resume_from_checkpoint
        self._origin = source and str(Path(source).expanduser().resolve())
        self._records = self._run_on_rank_zero(self._find_records)  # in step order
        self._identity: dict[str, str] = {}
        self.require_identity(identity)
        self._run_on_rank_zero(self._claim_log_directory)

    @property
    def checkpoints(self) -> list[CheckpointInfo]:
        return [CheckpointInfo(record["run_id"], record["step"], path) for path, record in self._records.items()]

    @property
    def run_ids(self) -> set[str | None]:
        """Of the checkpoints in `directory`."""
        return {record["run_id"] for path, record in self._records.items() if path.parent == self.directory}

    def require_identity(self, identity: Mapping[str, str]) -> None:
        self._identity |= identity
        for path, record in self._records.items():
            for name, value in identity.items():
                if (saved := record["identity"].get(name, value)) != value:
                    raise UserError(f"{path} is of a run with another {name} ({saved}, not {value}); {NEW_RUN_HINT}")

    def get_resume_checkpoint(self) -> CheckpointInfo:
        """A run keeps its id even if it is killed before its first checkpoint, so that its critic recognizes it.

        A run that branches from another directory's checkpoint gets a new id, so it cannot modify that run's critic.
        """

        def get_run_id() -> str:
            if not self.config.checkpointing.enabled:
                return uuid.uuid4().hex
            if not (self.directory / RUN_ID_FILE).exists():
                with files.write_atomically(self.directory / RUN_ID_FILE) as temporary_path:
                    files.write_json(temporary_path, {"run_id": uuid.uuid4().hex})
            return files.read_json(self.directory / RUN_ID_FILE)["run_id"]

        last = self.checkpoints[-1] if self._records else CheckpointInfo(None, 0, None)
        return last if self.run_ids else replace(last, run_id=self._run_on_rank_zero(get_run_id))

    def save(self, run_id: str | None, step: int, metrics: Metrics, write: Callable[[CheckpointInfo], None]) -> None:
        """No existing file changes until the new checkpoint is complete."""
        target, origin = self.directory / f"step_{step}", self._origin
        record = CheckpointRecord(run_id=run_id, step=step, identity=self._identity, metrics=metrics, origin=origin)

        def remove_temporary_paths() -> None:
            for temporary_path in self.directory.glob("*.partial"):
                files.remove_temporary_path(temporary_path.with_suffix(""))

        def commit_checkpoint() -> None:
            files.write_json(files.get_temporary_path(target) / RECORD_FILE, create_format_header(**record))
            files.commit_temporary_path(target)

        try:
            self._run_on_rank_zero(remove_temporary_paths)
            with self._distributed.track_phase("saving"):
                earlier_steps = tuple(checkpoint.step for checkpoint in self.checkpoints)
                write(CheckpointInfo(run_id, step, files.get_temporary_path(target), earlier_steps))
            self._run_on_rank_zero(commit_checkpoint)
        except OSError as error:
            self._run_on_rank_zero(remove_temporary_paths)
            intact = f"; {self.checkpoints[-1].directory} is intact" if self._records else ""
            raise UserError(f"cannot write {target}: {error.strerror or error}{intact}") from error
        self._records.pop(target, None)
        self._records[target] = record
        self.publish_model()

    def publish_model(self) -> None:
        """Hard-link the model of the last checkpoint into `hf`, where it survives the deletion of that checkpoint."""

        def link_model() -> None:
            with files.write_atomically(self.model_directory) as temporary_path:
                ignore = shutil.ignore_patterns(RESUME_DIRECTORY)
                shutil.copytree(list(self._records)[-1], temporary_path, ignore=ignore, copy_function=_link_or_copy)

        if self._records:
            self._modify_path(self.model_directory, link_model)
        elif self._run_on_rank_zero(self.model_directory.exists):
            self._modify_path(self.model_directory, partial(files.delete_directory, self.model_directory))

    def retain_steps(self, steps: Collection[int]) -> None:
        removed = [path for path, record in self._records.items() if record["step"] not in steps]
        removes_last = list(self._records)[-1:] == removed[-1:] != []
        for path in removed:
            del self._records[path]
        if removes_last:
            self.publish_model()  # first, since `hf` without a checkpoint would fail the next start
        for path in removed:
            if path.parent == self.directory:
                self._modify_path(path, partial(files.delete_directory, path))

    def prune_checkpoints(self) -> None:
        """Keep the last checkpoint, and the best of those that have the monitored metric."""
        top_k, sign = self.config.retention.save_top_k, -1 if self.config.retention.mode == "max" else 1
        scores = {x["step"]: self.get_score({"step": x["step"], **x["metrics"]}) for x in self._records.values()}
        ranked = sorted((step for step in scores if scores[step] is not None), key=lambda x: sign * (scores[x] or 0))
        self.retain_steps(scores if top_k < 0 else [max(scores), *ranked[:top_k]])

    def get_score(self, metrics: Metrics) -> float | None:
        """NeMo-Aligner's `val_x` is `val/x` or `val_rollouts/x` here."""
        monitor = self.config.retention.monitor
        name = monitor.removeprefix("validation_").removeprefix("val_").removeprefix("global_")
        return next((metrics[x] for x in (monitor, f"val/{name}", f"val_rollouts/{name}") if x in metrics), None)

    def _modify_path(self, path: Path, action: Callable[[], None]) -> None:
        with files.translate_os_errors(f"modify {path}"):
            self._run_on_rank_zero(action)

    def _find_records(self) -> dict[Path, CheckpointRecord]:
        config, directory = self.config.checkpointing, self.directory
        with files.translate_os_errors(f"create the log directory {directory.parent}"):
            directory.parent.mkdir(parents=True, exist_ok=True)
        entries = [path for path in directory.glob("*") if path.suffix != ".partial" and path.name != RUN_ID_FILE]
        saved = sorted((x for x in entries if re.fullmatch(r"step_\d+", x.name)), key=lambda x: int(x.name[5:]))
        if entries and not (saved and config.resume_if_exists):
            reason = "exp_manager.resume_if_exists is false" if saved else "it cannot be resumed"
            raise UserError(f"{directory} contains {entries[0].name} from an earlier run, and {reason}; {NEW_RUN_HINT}")
        if not (config.resume_ignore_no_checkpoint or saved or self._origin):
            raise UserError(f"{directory} has no checkpoint, and exp_manager.resume_ignore_no_checkpoint is false")
        records = {path: _read_record(path) for path in saved}
        if not self._origin or (saved and self._origin == str(saved[-1].resolve())):
            return records
        origin = Path(self._origin)
        if saved and records[saved[-1]]["origin"] != self._origin:
            raise UserError(f"{directory} has {saved[-1].name}, which does not continue {origin}; {NEW_RUN_HINT}")
        # A critic may have to restore the origin, although it has later checkpoints.
        needs_origin = not saved or (origin.exists() and origin.parent != directory.resolve())
        return {origin: _read_record(origin), **records} if needs_origin else records

    def _claim_log_directory(self) -> None:
        """Protect the metrics of a run that has no checkpoint."""
        directory, expected = self.directory.parent, {name: self._identity.get(name) for name in ("trainer", "model")}
        actual = files.read_json(path) if (path := directory / "run.json").exists() else None
        if actual and actual != expected and (directory / "metrics.jsonl").exists():
            raise UserError(f"{directory} has the metrics of another model or trainer; {NEW_RUN_HINT}")
        if actual != expected:
            with files.write_atomically(path) as temporary_path:
                files.write_json(temporary_path, expected)


def _read_record(directory: Path) -> CheckpointRecord:
    return cast(CheckpointRecord, read_format_header(files.read_json(directory / RECORD_FILE), directory))


def _link_or_copy(source: str, target: str) -> None:
    with suppress(OSError):  # not every file system has hard links
        return os.link(source, target)
    shutil.copyfile(source, target)
