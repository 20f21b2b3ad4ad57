"""The rows of the speed table, each with its baseline and target."""

from dataclasses import dataclass, field

from benchmarks.speed.job import Settings

WORKLOADS = ("usual", "short", "long", "shape")
TP_KEY = "model.tensor_model_parallel_size"
LAYOUTS: dict[str, Settings] = {
    "tp": {TP_KEY: 2},
    "pp": {"model.pipeline_model_parallel_size": 2},
    "dp": {"trainer.devices": 2},
}


@dataclass(frozen=True)
class Row:
    title: str
    task: str  # rows with the same task share their measurements
    baseline: str | None  # "ours": this package on one rank with all threads
    target: str
    layout: Settings = field(default_factory=dict)
    workloads: tuple[str, ...] = WORKLOADS


ROWS = {
    "ppo": Row("PPO step over HTTP", "ppo", "TRL 1.12", "3x"),
    "grpo": Row("GRPO step", "grpo", "TRL", "4x"),
    "rloo": Row("RLOO step", "rloo", "TRL", "4x"),
    "reward": Row("Reward model step", "reward", "TRL", "2.5x"),
    "dpo": Row("DPO step", "dpo", "TRL", "2.5x"),
    "kto": Row("KTO step", "kto", "TRL", "2.5x"),
    "sft": Row("SFT step", "sft", "TRL", "2x, or 70% of peak"),
    "lora": Row("SFT step, LoRA", "lora", "TRL", "2x, or 70% of peak"),
    **{f"generate-{n}": Row(f"Generation, batch of {n}", f"generate-{n}", "transformers", "3x") for n in (1, 32, 256)},
    **{
        f"llama-{n}": Row(f"Generation, batch of {n}", f"generate-{n}", "llama.cpp", "1x" if n > 1 else "")
        for n in (1, 32, 256)
    },
    "server": Row("Reward server, 16 clients", "server", "transformers", "2x"),
    "annotate": Row("Annotation of a file", "annotate", "transformers", "2x"),
    "latency": Row("One short request", "latency", None, "under +5 ms", workloads=("usual", "shape")),
    **{f"train-{x}": Row(f"SFT step, {x.upper()} 2", "sft", "ours", "0.75x", layout) for x, layout in LAYOUTS.items()},
    **{
        f"generate-{x}": Row(f"Generation, batch of 32, {x.upper()} 2", "generate-32", "ours", "0.75x", layout)
        for x, layout in LAYOUTS.items()
    },
    "start-help": Row("`--help`", "start-help", None, "2 s", workloads=("usual",)),
    "start-error": Row("A config error", "start-error", None, "2 s", workloads=("usual",)),
    "start-ppo": Row("First PPO step begins", "start-ppo", None, "20 s", workloads=("usual", "shape")),
}
