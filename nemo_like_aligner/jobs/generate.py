"""Sample from a checkpoint."""

import json
import logging
import sys
import time
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import TextIO

from tqdm import tqdm

from nemo_like_aligner.common import UserError
from nemo_like_aligner.common.files import translate_os_errors
from nemo_like_aligner.core import Batch
from nemo_like_aligner.data.dataset import read_examples
from nemo_like_aligner.data.formats import PromptFormat
from nemo_like_aligner.data.sources import Source
from nemo_like_aligner.data.tokenizer import Tokenizer
from nemo_like_aligner.distributed.context import DistributedContext
from nemo_like_aligner.inference.engine import ColocatedInferenceEngine
from nemo_like_aligner.jobs.config import SAMPLES_PER_CALL, GenerateJobConfig
from nemo_like_aligner.jobs.model_setup import prepare_rank_model
from nemo_like_aligner.jobs.planning import DataLengths, check_memory_plan
from nemo_like_aligner.serving.policy_service import decode_completions

log = logging.getLogger(__name__)


def run_job(config: GenerateJobConfig, distributed: DistributedContext) -> None:
    if (config.prompt is None) == (config.prompts_file is None):
        raise UserError('set either prompt="some text" or prompts_file=prompts.jsonl')
    setup = prepare_rank_model(config, distributed)
    tokenizer, context_length = Tokenizer(setup.checkpoint), setup.get_context_length(capped=False)
    if config.chat and not tokenizer.supports_chat:
        raise UserError(f"{setup.checkpoint.source} has no chat template: set chat=false")
    prompts, rows = _read_prompts(config, tokenizer, context_length)
    sampling = config.generation.create_sampling_params(tokenizer, context_length)
    if output_path := config.output_file and Path(config.output_file).expanduser():
        distributed.run_on_rank_zero(lambda: _check_output_path(output_path))

    indices = [index for index in range(len(rows)) for _ in range(config.num_samples)]
    max_length = min(context_length, max(map(len, rows)) + sampling.max_new_tokens)
    lengths = DataLengths(max_length, max_length, max(map(len, rows)) * (config.num_samples > 1))
    setup = replace(setup, requirements=replace(setup.requirements, batch_size=len(indices), sample_count=len(indices)))
    inference = ColocatedInferenceEngine(check_memory_plan(setup, distributed, lengths).create_engine(distributed))
    start_time, token_count = time.perf_counter(), 0
    with ExitStack() as stack:
        disable_bar = distributed.rank > 0 or len(indices) == 1 or None  # None: unless on a terminal
        bar = stack.enter_context(tqdm(total=len(indices), unit="sample", disable=disable_bar, dynamic_ncols=True))
        output: TextIO = sys.stdout
        if output_path and distributed.rank == 0:
            output = stack.enter_context(output_path.open("w", encoding="utf-8"))
        for start in range(0, len(indices), SAMPLES_PER_CALL):
            chunk = indices[start : start + SAMPLES_PER_CALL]

            def report_progress(fraction: float, start: int = start, size: int = len(chunk)) -> None:
                bar.update(start + round(fraction * size) - bar.n)

            batch = Batch.from_rows(rows[index] for index in chunk)
            batch = inference.generate(batch, sampling, (config.model.seed, start), report_progress)
            token_count += int(batch.loss_mask.sum())
            if distributed.rank == 0:
                for index, fields in zip(chunk, map(dict, decode_completions(batch, tokenizer)), strict=True):
                    record = {"prompt": prompts[index], "response": fields.pop("text"), **fields}
                    is_plain = config.prompt is not None and not output_path
                    print(record["response"] if is_plain else json.dumps(record, ensure_ascii=False), file=output)
                output.flush()
    log.info("generated %d tokens in %.2f s", token_count, time.perf_counter() - start_time)


def _read_prompts(config: GenerateJobConfig, tokenizer: Tokenizer, max_length: int) -> tuple[list, list[list[int]]]:
    """Return the prompts as the records have them, and as tokens."""
    record_format = PromptFormat(tokenizer=tokenizer, as_chat=config.chat)
    if config.prompts_file:
        examples = list(read_examples(Source(config.prompts_file, fields=config.fields), record_format))
    else:
        examples = record_format({"text": config.prompt}, dict)
    rows = tokenizer.encode([row.text or "" for (row,) in examples], add_bos=config.generation.sampling.add_bos)
    for index, row in enumerate(rows, 1):
        if not 0 < len(row) <= (limit := max_length - 1):
            raise UserError(f"prompt {index} has {len(row)} tokens; model.encoder_seq_length allows 1 to {limit}")
    return [row.record["prompt"] for (row,) in examples if row.record], rows


def _check_output_path(path: Path) -> None:
    if path.is_file() and path.stat().st_size:
        raise UserError(f"{path} exists: remove it, or choose another output_file")
    with translate_os_errors(f"write {path}"):
        path.parent.mkdir(parents=True, exist_ok=True)
        path.open("a").close()
