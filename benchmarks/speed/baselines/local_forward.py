"""Alternates requests to a reward server with the same forward pass on a rank that is launched like the server's."""

import timeit
from dataclasses import replace
from functools import partial
from pathlib import Path
from statistics import median
from typing import Any

import numpy as np

from benchmarks.speed.job import Job, Result, Settings, read_jsonl, run_baseline, write_jsonl
from nemo_like_aligner.launch.processes import launch_jobs, prepare_environment
from nemo_like_aligner.serving.http import HttpClient

# The imports in the functions load torch, which must follow prepare_environment.


def measure_job(job: Job, settings: Settings, directory: Path) -> Result:
    prepare_environment()
    from nemo_like_aligner.jobs.commands import get_commands
    from nemo_like_aligner.jobs.devices import create_job

    config, _ = get_commands()["serve_reward_model"].load_config([f"rm_model_file={job.reward_model}"])
    server_job, output_path = create_job("serve_reward_model", config), directory / "forward.json"
    arguments = server_job.config, job.texts, settings["port"], output_path
    launch_jobs([replace(server_job, function=f"{__spec__.name}:measure_on_rank", config=arguments)])
    return read_jsonl(output_path)[0]


def measure_on_rank(arguments: tuple, distributed: Any) -> None:
    from nemo_like_aligner.core.batch import Batch
    from nemo_like_aligner.data.tokenizer import Tokenizer
    from nemo_like_aligner.jobs import scoring
    from nemo_like_aligner.jobs.model_setup import prepare_rank_model
    from nemo_like_aligner.jobs.planning import check_memory_plan

    config, texts, port, output_path = arguments
    setup = check_memory_plan(prepare_rank_model(config, distributed), distributed)
    engine = setup.create_engine(distributed, head_width=setup.checkpoint.head_width)
    scorer = scoring.create_scorer(engine, scoring.create_standardization(config.scoring, setup.checkpoint))
    client, request_times, forward_times = HttpClient("127.0.0.1", port, 60), [], []
    # Interleaved, because the host's speed drifts by more than the difference between the two times.
    for text, row in zip(texts, Tokenizer(setup.checkpoint).encode(texts), strict=True):
        request = {"sentences": np.array([[text.encode()]], object)}
        request_times.append(timeit.timeit(partial(client.infer, "reward_model", request, "rewards"), number=1))
        forward_times.append(timeit.timeit(partial(scorer.compute_rewards, Batch.from_rows([row])), number=1))
    write_jsonl(output_path, [{"seconds": median(request_times), "forward_s": median(forward_times)}])


if __name__ == "__main__":
    run_baseline(measure_job)
