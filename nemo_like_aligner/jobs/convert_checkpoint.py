"""Write a checkpoint in another format. It needs no ranks."""

import logging
from pathlib import Path

from nemo_like_aligner.checkpoints.convert import convert_checkpoint
from nemo_like_aligner.common import UserError, require_value
from nemo_like_aligner.jobs.config import ConvertJobConfig
from nemo_like_aligner.jobs.model_setup import get_dtype, open_job_checkpoint

log = logging.getLogger(__name__)


def run_job(config: ConvertJobConfig) -> None:
    target = Path(require_value(config.output_path, "output_path", "a new directory or *.nemo file")).expanduser()
    if target.is_file() or any(target.glob("*")):
        raise UserError(f"{target} exists: remove it, or choose another output_path")
    path = target.resolve() if target.is_dir() else target.absolute()
    convert_checkpoint(open_job_checkpoint(config), path, merge=config.merge_adapter, dtype=get_dtype(config.precision))
    log.info("wrote %s", target)
