"""Writes a run's config, metrics and samples to files, TensorBoard and Weights & Biases."""

import json
import logging
import re
import uuid
from collections.abc import Iterable, Mapping, Sequence
from itertools import takewhile
from pathlib import Path
from typing import Any

import yaml
from torch.utils.tensorboard import SummaryWriter

from nemo_like_aligner.common import UserError, files
from nemo_like_aligner.common.config import nest_values
from nemo_like_aligner.core import Metrics, RankZeroRunner
from nemo_like_aligner.training.config import ExperimentConfig

log = logging.getLogger(__name__)
Row = Mapping[str, Any]


class MetricsLogger:
    """Rank 0 writes. A step that is repeated after a resume is recorded once."""

    def __init__(self, config: ExperimentConfig, job_values: Row, run_on_rank_zero: RankZeroRunner) -> None:
        """`job_values` has the value of each key of the job."""
        self._config, self._directory, self._job_config = config.logging, config.log_directory, nest_values(job_values)
        self._run_on_rank_zero = run_on_rank_zero
        self._truncation_step: int | None = None
        self._tensorboard: SummaryWriter | None = None
        self._wandb: WandbLogger | None = None

    def resume(self, step: int) -> None:
        """Discard the records after `step`, but only when the next one is written."""
        self._truncation_step = step
        if self._config.create_wandb_logger:
            self._run_on_rank_zero(lambda: self._open_wandb(step))

    def write(self, step: int, metrics: Metrics, samples: Sequence[Row] = ()) -> None:
        self._run_on_rank_zero(lambda: self._write_records(step, metrics, samples))
        self._truncation_step = None

    def close(self) -> None:
        if self._tensorboard:
            self._tensorboard.close()
        if self._wandb:
            self._wandb.run.finish()

    def _write_records(self, step: int, metrics: Metrics, samples: Sequence[Row]) -> None:
        try:
            if self._truncation_step is not None:
                self._open_files(self._truncation_step)
            _append_rows(self._directory / "metrics.jsonl", step, [metrics])
            _append_rows(self._directory / "samples.jsonl", step, samples)
            if self._tensorboard:
                for name, value in metrics.items():
                    self._tensorboard.add_scalar(name, value, step)
                self._tensorboard.flush()
            if self._wandb:
                self._wandb.write(step, metrics, samples)
        except OSError as error:
            raise UserError(f"cannot write {error.filename or self._directory}: {error.strerror}") from error

    def _open_files(self, step: int) -> None:
        with files.write_atomically(self._directory / "config.yaml") as temporary_path:
            temporary_path.write_text(yaml.safe_dump(self._job_config, sort_keys=False))
        for path in filter(Path.exists, (self._directory / "metrics.jsonl", self._directory / "samples.jsonl")):
            with path.open("r+b") as file:
                file.truncate(sum(map(len, takewhile(lambda line: _is_complete_up_to(step, line), file))))
        if self._tensorboard:
            self._tensorboard.close()
        if self._config.create_tensorboard_logger:
            self._tensorboard = SummaryWriter(str(self._directory / "tensorboard"), purge_step=step + 1)

    def _open_wandb(self, step: int) -> None:
        if self._wandb:
            self._wandb.run.finish()
        self._wandb = WandbLogger(self._directory, self._job_config, self._config.wandb_logger_kwargs, step)


class WandbLogger:
    """W&B cannot overwrite a step, so a resumed run skips the steps that it has sent."""

    def __init__(self, directory: Path, job_config: Row, overrides: Row, step: int) -> None:
        self._path = directory / "wandb_run.json"
        is_resumed = step and self._path.exists()
        self._sent: dict[str, Any] = files.read_json(self._path) if is_resumed else {"id": uuid.uuid4().hex, "step": 0}
        # Their options may contain secrets, and so may the command line, which is part of W&B's metadata.
        config = {key: value for key, value in job_config.items() if key not in ("rewards", "environment")}
        arguments: dict[str, Any] = {"project": "nemo_like_aligner", "name": directory.resolve().name, "dir": directory}
        arguments |= {"id": self._sent["id"], "resume": "allow", "reinit": "create_new", "config": config}
        arguments |= {"settings": {"console": "off", "silent": True, "x_disable_meta": True}}
        arguments |= {name: value for name, value in overrides.items() if value is not None}
        if arguments.pop("offline", False):  # Lightning's name
            arguments["mode"] = "offline"
        try:
            import wandb

            self.run = wandb.init(**arguments)
        except Exception as error:
            hint = "It needs `pip install wandb`, and `wandb login` or exp_manager.wandb_logger_kwargs.mode=offline"
            raise UserError(f"Weights & Biases did not start ({error}). {hint}") from error
        self._create_table = wandb.Table
        log.info("Weights & Biases: %s", self.run.dir if self.run.offline else self.run.url)

    def write(self, step: int, metrics: Metrics, samples: Sequence[Row]) -> None:
        if step <= self._sent["step"]:
            return
        tables = {}
        for split in {sample["split"] for sample in samples}:
            rows = [[step, x["prompt"], x["response"], x["reward"]] for x in samples if x["split"] == split]
            tables[f"table/{split}_rollouts"] = self._create_table(["step", "prompt", "response", "reward"], rows)
        self.run.log({**metrics, **tables}, step, commit=True)
        self._sent["step"] = step
        with files.write_atomically(self._path) as temporary_path:
            files.write_json(temporary_path, self._sent)


def _append_rows(path: Path, step: int, rows: Iterable[Row]) -> None:
    if lines := "".join(json.dumps({"step": step, **row}) + "\n" for row in rows):
        with path.open("a") as file:
            file.write(lines)


def _is_complete_up_to(step: int, line: bytes) -> bool:
    match = re.match(rb'{"step": (\d+)\b.*}\s*\n', line)  # a kill can truncate the last line
    return match is not None and int(match[1]) <= step
