"""PPO in TRL 1.12."""

import os
from pathlib import Path

import torch
from datasets import Dataset
from torch import Tensor
from torch.utils.data import ConcatDataset, DataLoader
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification, AutoTokenizer
from trl.experimental.ppo import PPOConfig, PPOTrainer, ppo_trainer

from benchmarks.speed.baselines.compilation import compile_layers
from benchmarks.speed.baselines.trl_common import StepTimer, create_training_arguments
from benchmarks.speed.job import KL_PENALTY, Job, Result, Settings, run_baseline


def measure_job(job: Job, settings: Settings, directory: Path) -> Result:
    tokenizer = AutoTokenizer.from_pretrained(job.model, padding_side="left", pad_token="<|endoftext|>")
    prompts = Dataset.from_dict({"input_ids": tokenizer([x["prompt"] for x in job.records]).input_ids})
    timer, token_counts, texts, generate = StepTimer(), [], [], ppo_trainer.batch_generation
    fixed_lengths, use_autocast = iter(x.get("new_tokens") for x in job.records), settings.get("fp32_master", False)

    def generate_and_record(model: object, queries: Tensor, *arguments: object) -> tuple[Tensor, Tensor]:
        with torch.autocast(queries.device.type, enabled=use_autocast):  # TRL uses autocast only for updates
            rows, logits = generate(model, queries, *arguments)
        responses = rows[:, queries.shape[1] :]
        for response, length in zip(responses, fixed_lengths, strict=False):
            if length:
                response[length - 1] = tokenizer.eos_token_id
        is_stop = (responses == tokenizer.eos_token_id).long()
        new_token_count = (is_stop.cumsum(1) - is_stop == 0).sum()  # including the first stop token
        token_counts.append(int(new_token_count + (queries != tokenizer.pad_token_id).sum()))
        texts.append(tokenizer.batch_decode(rows, skip_special_tokens=True))
        return rows, logits

    ppo_trainer.batch_generation = generate_and_record
    os.environ["ACCELERATE_MIXED_PRECISION"] = "bf16" if use_autocast else "no"  # this trainer ignores `bf16`
    config = PPOConfig(
        **create_training_arguments(directory, job.batch_size, settings["micro_batch"])
        | {"use_cpu": not settings.get("gpu")},
        **{"kl_coef": KL_PENALTY, "learning_rate": 9e-7} | settings.get("config", {}),
        total_episodes=len(prompts),
        local_rollout_forward_batch_size=settings["rollout_batch"],
        num_ppo_epochs=1,
        response_length=job.max_new_tokens,
        temperature=1.0,
        stop_token="eos",
        num_sample_generations=0,
        bf16=use_autocast,
    )
    frozen_dtype = "bfloat16" if settings.get("bf16") else "float32"
    dtypes = "float32" if use_autocast else frozen_dtype, frozen_dtype
    policy, reference = (AutoModelForCausalLM.from_pretrained(job.model, dtype=x) for x in dtypes)
    critic, reward_model = (
        AutoModelForSequenceClassification.from_pretrained(job.reward_model, dtype=x) for x in dtypes
    )
    models = {"model": policy, "ref_model": reference, "reward_model": reward_model, "value_model": critic}
    if settings.get("compile"):
        for model in models.values():
            compile_layers(model)
    trainer = PPOTrainer(config, tokenizer, **models, train_dataset=prompts, eval_dataset=prompts, callbacks=[timer])
    # File order, so that both systems read the same prompts in the same steps.
    # The data is repeated because, in a loader's last batch, accelerate steps the optimizer after every micro-batch.
    loader = DataLoader(ConcatDataset([prompts] * 2), job.batch_size, collate_fn=trainer.data_collator)
    trainer.dataloader = trainer.accelerator.prepare(loader)
    trainer.train()
    if "config" in settings:  # for benchmarks.speed.learning
        kl = [x["objective/kl"] for x in trainer.state.log_history if "objective/kl" in x]
        steps = zip(timer.seconds, kl, texts, strict=True)
        return {"steps": [dict(zip(("seconds", "kl", "texts"), step, strict=True)) for step in steps]}
    return timer.create_result(job, token_counts)


if __name__ == "__main__":
    run_baseline(measure_job)
