"""Every trainer except PPO, in the latest TRL."""

from itertools import pairwise
from pathlib import Path

import trl
from datasets import Dataset
from peft import LoraConfig
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification, AutoTokenizer

from benchmarks.speed.baselines.compilation import compile_layers
from benchmarks.speed.baselines.trl_common import StepTimer, create_training_arguments
from benchmarks.speed.job import (
    KL_PENALTY,
    LORA_RANK,
    SAMPLES_PER_PROMPT,
    Job,
    Result,
    Settings,
    compute_reward,
    run_baseline,
)


def measure_job(job: Job, settings: Settings, directory: Path) -> Result:
    name = {"reward": "Reward", "lora": "SFT"}.get(job.task, job.task.upper())
    example_count = job.batch_size * (SAMPLES_PER_PROMPT if job.max_new_tokens else 1)
    arguments = create_training_arguments(directory, example_count, settings["micro_batch"]) | {
        "num_train_epochs": 1,
        "logging_steps": 1,
        "bf16": settings.get("fp32_master", False),  # autocast
    }
    trainer_arguments: dict = {}
    dtype = "bfloat16" if settings.get("bf16") and not settings.get("fp32_master") else "float32"
    Dataset.shuffle = lambda self, **_: self  # KTO has no option to read in file order
    if job.max_new_tokens:
        trainer_arguments["reward_funcs"] = lambda prompts, completions, **_: list(
            map(compute_reward, prompts, completions)
        )
        arguments |= {
            "num_generations": SAMPLES_PER_PROMPT,
            "max_completion_length": job.max_new_tokens,
            "generation_kwargs": {"min_new_tokens": job.max_new_tokens},
            "beta": KL_PENALTY if job.task == "rloo" else 0.0,
            "shuffle_dataset": False,
        }
    else:
        arguments |= {"max_length": None, "train_sampling_strategy": "sequential"}
    if settings.get("padding_free"):
        arguments["padding_free"] = True
    if job.task == "lora":
        trainer_arguments["peft_config"] = LoraConfig(
            r=LORA_RANK, target_modules=["q_proj", "k_proj", "v_proj"], task_type="CAUSAL_LM"
        )
    if job.task in ("dpo", "kto"):
        trainer_arguments["ref_model"] = AutoModelForCausalLM.from_pretrained(job.model, dtype=dtype)
    model_class = AutoModelForSequenceClassification if job.reward_model else AutoModelForCausalLM
    trainer = getattr(trl, f"{name}Trainer")(
        policy := model_class.from_pretrained(job.reward_model or job.model, dtype=dtype),
        args=getattr(trl, f"{name}Config")(**arguments),
        train_dataset=Dataset.from_list(job.records),
        processing_class=AutoTokenizer.from_pretrained(job.model),
        callbacks=[timer := StepTimer()],
        **trainer_arguments,
    )
    if settings.get("compile"):
        for model in filter(None, [policy, getattr(trainer, "ref_model", None)]):
            compile_layers(model)
    trainer.train()
    cumulative_token_counts = [0, *(x["num_tokens"] for x in trainer.state.log_history if "loss" in x)]
    return timer.create_result(job, [after - before for before, after in pairwise(cumulative_token_counts)])


if __name__ == "__main__":
    run_baseline(measure_job)
