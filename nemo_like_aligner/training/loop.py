"""The only training loop: steps, validation, logging, progress, checkpointing, pausing and resuming."""

import logging
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import closing, contextmanager
from dataclasses import dataclass
from statistics import fmean

from tqdm import tqdm
from tqdm.contrib.logging import logging_redirect_tqdm

from nemo_like_aligner.algorithms.base import Algorithm
from nemo_like_aligner.checkpoints.convert import convert_checkpoint
from nemo_like_aligner.checkpoints.loader import open_checkpoint
from nemo_like_aligner.common import UserError
from nemo_like_aligner.core import Batch, CheckpointInfo, Metrics, Timers, add_prefix
from nemo_like_aligner.distributed.context import DistributedContext
from nemo_like_aligner.training.checkpoint_manager import CheckpointManager
from nemo_like_aligner.training.metrics_logger import MetricsLogger

log = logging.getLogger(__name__)
BAR_FORMAT = "{n}/{total} |{bar}| {remaining} left{postfix}"


@dataclass(frozen=True)
class Schedule:
    step_count: int
    steps_per_epoch: int
    validation_interval: int  # 0: never
    save_interval: int  # 0: after the last step only
    deadline: float  # a Unix time; the run pauses after the step that passes it

    def is_due(self, step: int, interval: int) -> bool:
        return step == self.step_count or (interval > 0 and step % interval == 0)


@dataclass(frozen=True)
class Trainer:
    algorithm: Algorithm
    schedule: Schedule
    manager: CheckpointManager
    logger: MetricsLogger
    distributed: DistributedContext

    def fit(self, iterate_batches: Callable[[int], Iterator[Batch]], nemo_file_name: str | None) -> bool:
        """Return False if the run paused. `iterate_batches(n)` skips the first n batches.

        All randomness is keyed by the step, so no RNG state is saved.
        """
        start, step_count = self.manager.get_resume_checkpoint(), self.schedule.step_count
        if start.step >= step_count:
            log.info("%s has finished all %d steps: raise max_steps or max_epochs", start.directory, start.step)
        else:
            if start.directory:
                log.info("resuming from %s", start.directory)
            with closing(self.logger):
                self.logger.resume(start.step)
                self.algorithm.load(start)
                last_step = self._run_steps(iterate_batches(start.step), start)
            if last_step < step_count:
                log.info("paused at step %d of %d, and saved; the same command resumes", last_step, step_count)
                return False
        if self.manager.config.checkpointing.enabled:
            self._export_model(nemo_file_name)
        return True

    def _run_steps(self, batches: Iterator[Batch], start: CheckpointInfo) -> int:
        """Return the last step that ran."""
        algorithm, schedule, manager, config = self.algorithm, self.schedule, self.manager, self.manager.config
        is_visible = self.distributed.rank == 0
        with track_progress(start.step, schedule.step_count, algorithm.progress_metrics, visible=is_visible) as report:
            for step in range(start.step + 1, schedule.step_count + 1):
                timers, validation = Timers(), Metrics()
                with timers("step_time"):
                    metrics = algorithm.train_step(step, batch := next(batches))
                token_count = algorithm.count_tokens(batch, metrics)
                metrics["timers/tokens_per_second"] = token_count / timers.seconds["step_time"]
                if schedule.validation_interval and schedule.is_due(step, schedule.validation_interval):
                    with timers("validation_time"):
                        metrics |= (validation := algorithm.validate())
                metrics |= add_prefix("timers", timers.seconds)
                self.logger.write(step, metrics, algorithm.pop_samples(config.logging.samples_per_step))
                report(step, metrics)

                # A pause adds only a checkpoint, so that interruptions do not change the result.
                pause = self.distributed.supervisor.is_shutdown_requested() or time.time() > schedule.deadline
                pause = any(self.distributed.all_gather_objects(pause))
                if config.checkpointing.enabled and (pause or schedule.is_due(step, schedule.save_interval)):
                    manager.save(start.run_id, step, metrics, algorithm.save)
                    has_score = manager.get_score({"step": step, **metrics}) is not None
                    if validation and config.retention.save_top_k > 0 and not has_score:
                        setting = f"exp_manager.checkpoint_callback_params.monitor={config.retention.monitor}"
                        raise UserError(f"{setting} is none of {', '.join(validation)}: correct it to resume the run")
                    manager.prune_checkpoints()
                    if pause:
                        return step
        return schedule.step_count

    def _export_model(self, nemo_file_name: str | None) -> None:
        with self.distributed.track_phase("saving"):
            self.manager.publish_model()  # an earlier run may have been killed just before this
            log.info("the model is in %s", path := str(self.manager.model_directory))
            if nemo_file_name:
                target, run_on_rank_zero = self.manager.directory / nemo_file_name, self.distributed.run_on_rank_zero
                run_on_rank_zero(lambda: convert_checkpoint(open_checkpoint(path), target, merge=False))
                log.info("and in %s", target)


@contextmanager
def track_progress(start: int, total: int, labels: Mapping[str, str], *, visible: bool) -> Iterator[Callable]:
    """Yield a function of a step and its metrics. `labels` maps labels to the metrics to show."""
    durations: list[float] = []

    def report_step(step: int, metrics: Metrics) -> None:
        values = [f"{label} {metrics[name]:.3f}" for label, name in labels.items() if name in metrics]
        summary = ", ".join([*values, f"{metrics['timers/tokens_per_second']:,.0f} tokens/s"])
        bar.set_postfix_str(summary, refresh=False)
        bar.update()
        if bar.disable:
            durations.append(metrics["timers/step_time"] + metrics.get("timers/validation_time", 0))
            remaining = tqdm.format_interval(fmean(durations[-100:]) * (total - step))
            log.info("step %d/%d: %s, %.1f s, %s left", step, total, summary, metrics["timers/step_time"], remaining)

    bar = tqdm(initial=start, total=total, disable=None if visible else True, dynamic_ncols=True, bar_format=BAR_FORMAT)
    with bar, logging_redirect_tqdm([logging.getLogger("nemo_like_aligner")]):  # prints messages above the bar
        yield report_step
