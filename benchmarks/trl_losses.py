"""TRL's loss and gradients on one batch, for benchmarks/parity.py. It runs in TRL's environment."""

import json
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch
import trl
from datasets import Dataset
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification, AutoTokenizer

directory = Path(sys.argv[1])
tokenizer = AutoTokenizer.from_pretrained(directory / "policy")


def load_model(name: str) -> torch.nn.Module:
    model_class = AutoModelForSequenceClassification if name == "reward_model" else AutoModelForCausalLM
    model = model_class.from_pretrained(directory / name)
    model.get_input_embeddings().padding_idx = None  # this package trains the pad token's embedding too
    return model


def create_trainer(case: dict) -> Any:
    trainer_name, records = case["trainer"], case["records"]
    settings = {"per_device_train_batch_size": len(case.get("samples") or records), **case["settings"]}
    common_settings = {"use_cpu": True, "bf16": False, "gradient_checkpointing": False, "report_to": "none"}
    config = getattr(trl, f"{trainer_name}Config")(str(directory / "out"), **common_settings, **settings)
    arguments = {"ref_model": load_model("reference")} if trainer_name in ("DPO", "KTO") else {}
    if "samples" in case:
        arguments["reward_funcs"] = lambda **_: case["rewards"]
    model, data = load_model("reward_model" if trainer_name == "Reward" else "policy"), Dataset.from_list(records)
    trainer_class = getattr(trl, f"{trainer_name}Trainer")
    trainer = trainer_class(model, args=config, train_dataset=data, processing_class=tokenizer, **arguments)
    if "samples" in case:  # TRL computes the rewards, advantages and loss of fixed samples
        if config.beta:
            trainer.ref_model.load_state_dict(load_model("reference").state_dict())
        trainer._generate_single_turn = partial(replay_samples, trainer._generate_single_turn, case["samples"])
    return trainer


def replay_samples(generate: Callable, samples: list[list[int]], *args: object, **kwargs: object) -> object:
    result = generate(*args, **kwargs)
    return (samples, *result[1:]) if isinstance(result, tuple) else samples


results = {}
for name, case in json.loads((directory / "cases.json").read_text()).items():
    trainer = create_trainer(case)
    trainer.model.train()
    trainer.current_gradient_accumulation_steps = 1
    rows = list(trainer.train_dataset)
    if "samples" in case:
        rows = [row for row in rows for _ in range(trainer.args.num_generations)]
    loss = trainer.compute_loss(trainer.model, trainer._prepare_inputs(trainer.data_collator(rows)))
    loss.backward()
    results[name] = loss.item(), {key: x.grad for key, x in trainer.model.named_parameters()}
    if name == "KTO":
        # TRL shuffles, and joins each prompt to the previous row's answer. This package joins it to the next row's.
        order = Dataset.from_dict({"index": range(len(rows))}).shuffle(seed=trainer.args.seed)["index"]
        (directory / "kto_order.json").write_text(json.dumps(list(order)[::-1]))
torch.save((trl.__version__, results), directory / "trl.pt")
