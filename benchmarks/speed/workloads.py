"""The models and records of each workload."""

import random
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import chain, cycle, islice, pairwise
from pathlib import Path
from typing import Any

import torch
from transformers import (
    AutoModelForSequenceClassification,
    AutoTokenizer,
    PreTrainedModel,
    Qwen3Config,
    Qwen3ForCausalLM,
)

from benchmarks.speed.job import SAMPLES_PER_PROMPT, Job, read_jsonl
from nemo_like_aligner.data.steerlm_attributes import ATTRIBUTES, get_labeled_texts

USUAL_MAX_TOKENS, LONG_MIN_TOKENS = 384, 2000  # of a conversation
SIZES: dict[str, dict[str, Any]] = {  # `shape` defaults to the size of `usual`
    "offline": {"usual": 8, "short": 32, "long": 2},  # rows in a step; a pair has two
    "ppo": {"usual": (32, 128), "short": (16, 16), "long": (1, 32), "shape": (8, 64)},  # prompts, new tokens
    "groups": {"usual": (2, 64), "short": (2, 16), "long": (1, 16)},
    "server": {"usual": 32, "short": 128, "long": 4},  # requests
    "annotate": {"usual": 16, "short": 64, "long": 2},  # conversations
}
NEW_TOKENS_BY_PROMPT_COUNT = {1: 128, 32: 64, 256: 32}
LONG_PROMPT_STRIDE = 64  # in generation on `long`, every 64th prompt is long
# A step with at least this many new tokens amortizes its one-time costs, as a `long` step nearly does.
NO_WARMUP_MIN_TOKENS = 2048


@dataclass
class Pair:
    turns: list[str]  # of the prompt, alternating between user and assistant
    prompt: str
    chosen: str
    rejected: str


@dataclass
class Workload:
    name: str
    base_model: str
    data_directory: Path
    directory: Path
    scale: float
    step_count: int

    def __post_init__(self) -> None:
        self.tokenizer: Any = AutoTokenizer.from_pretrained(self.base_model)

    @cached_property
    def model(self) -> str:
        if self.name != "shape":
            return self.base_model
        values = {f"{x}_token_id": getattr(self.tokenizer, f"{x}_token_id") for x in ("bos", "eos", "pad")}
        values |= {"num_attention_heads": 16, "num_key_value_heads": 4, "head_dim": 64}
        values |= {"hidden_size": 1024, "intermediate_size": 4096, "num_hidden_layers": 4}  # 61M, plus the embedding
        config = Qwen3Config(vocab_size=len(self.tokenizer), tie_word_embeddings=True, **values)
        torch.manual_seed(0)
        return self._save_model(Qwen3ForCausalLM(config), self.directory / "model")

    def prepare_reward_model(self, head_width: int = 1) -> str:
        if (directory := self.directory / f"reward_model{head_width}").exists():
            return str(directory)
        source = self.model  # before seeding, since creating it draws random numbers
        torch.manual_seed(0)
        model = AutoModelForSequenceClassification.from_pretrained(source, num_labels=head_width)
        return self._save_model(model, directory)

    def create_job(self, task: str) -> Job:
        category, _, variant = task.partition("-")
        if category == "generate":
            records = self._create_prompts(self.name, int(variant), LONG_PROMPT_STRIDE)
            max_new_tokens = self._scale_count(NEW_TOKENS_BY_PROMPT_COUNT[int(variant)])
            lengths = [(self._count_tokens(x["prompt"]), max_new_tokens) for x in records]
            return Job(task, self.model, records, lengths, max_new_tokens=max_new_tokens)
        if category in ("ppo", "grpo", "rloo"):
            return self._create_online_job(task)
        if category in ("server", "annotate", "latency"):
            return self._create_scoring_job(task)
        if category == "start":
            records = self._create_prompts("short", 1)
            return Job(task, self.model, records, [], self.prepare_reward_model(), batch_size=1, max_new_tokens=1)
        return self._create_offline_job(task)

    def _create_offline_job(self, task: str) -> Job:
        rows_per_record, step_count = 2 if task in ("reward", "dpo") else 1, self.step_count
        batch_size = 2 * self._scale_count(self._get_size("offline") / 2) // rows_per_record
        timed_pairs = self._get_pairs(batch_size * step_count)
        records: list[dict] = []
        lengths = []
        for pairs in [self._get_warmup_pairs(batch_size), *(timed_pairs[x::step_count] for x in range(step_count))]:
            # Sorting within a step minimizes the baseline's padding, as grouping by length would at best.
            for index, pair in enumerate(sorted(pairs, key=lambda x: self._count_tokens(x.prompt + x.chosen))):
                answers = {"chosen": pair.chosen, "rejected": pair.rejected}
                answers = answers if rows_per_record == 2 else {"completion": pair.chosen}
                label = {"label": index % 2 == 0} if task == "kto" else {}
                records.append({"prompt": pair.prompt, **answers, **label})
                prompt_length = self._count_tokens(pair.prompt)
                lengths += [(prompt_length, self._count_tokens(text) + 1) for text in answers.values()]  # with EOS
        reward_model = self.prepare_reward_model() if task == "reward" else ""
        timed_lengths = lengths[batch_size * rows_per_record :]
        return Job(task, self.model, records, timed_lengths, reward_model, batch_size, 1, step_count)

    def _create_online_job(self, task: str) -> Job:
        prompt_count, max_new_tokens = self._get_size("ppo" if task == "ppo" else "groups")
        batch_size, group_size = self._scale_count(prompt_count), 1 if task == "ppo" else SAMPLES_PER_PROMPT
        timed_records = self._create_prompts(self.name, batch_size * self.step_count)
        warmup_step_count = int(batch_size * group_size * max_new_tokens < NO_WARMUP_MIN_TOKENS)
        warmup_records = [{"prompt": x.prompt} for x in self._get_warmup_pairs(batch_size * warmup_step_count)]
        return Job(
            task,
            self.model,
            records=warmup_records + timed_records,
            lengths=[(self._count_tokens(x["prompt"]), max_new_tokens) for x in timed_records] * group_size,
            reward_model=self.prepare_reward_model() if task == "ppo" else "",
            batch_size=batch_size,
            warmup_step_count=warmup_step_count,
            step_count=self.step_count,
            max_new_tokens=max_new_tokens,
        )

    def _create_scoring_job(self, task: str) -> Job:
        records = []
        if task == "latency":
            texts = [f"What is {x} plus 1? It is {x + 1}." for x in range(100, 200)]  # of equal length
        elif task == "server":
            texts = [x.prompt + x.chosen for x in self._get_pairs(self._scale_count(self._get_size(task)))]
        else:
            speakers = [{"from": "User"}, {"from": "Assistant", "label": "quality:0"}]
            for pair in self._get_pairs(self._scale_count(self._get_size(task))):
                turns = zip(cycle(speakers), [*pair.turns, pair.chosen])
                records.append({"conversations": [speaker | {"value": text} for speaker, text in turns]})
            texts = [text for record in records for text in get_labeled_texts(record).values()]
        reward_model = self.prepare_reward_model(len(ATTRIBUTES) if task == "annotate" else 1)
        return Job(task, self.model, records, [(self._count_tokens(x), 0) for x in texts], reward_model, texts=texts)

    def _create_prompts(self, workload_name: str, count: int, long_stride: int = 1) -> list[dict]:
        texts = [x["text"] for x in read_jsonl(self.data_directory / "benchmark_prompts.jsonl")]
        if workload_name == "short":
            texts = [x.prompt for x in self._short_pairs]
        texts = list(islice(cycle(texts), count))
        if workload_name == "long":
            long_pairs = islice(self._iterate_long_pairs(LONG_MIN_TOKENS, 1), len(texts[::long_stride]))
            texts[::long_stride] = [x.prompt for x in long_pairs]
        return [{"prompt": text} for text in texts]

    def _get_pairs(self, count: int) -> list[Pair]:
        if self.name == "long":
            return list(islice(self._iterate_long_pairs(LONG_MIN_TOKENS // 2, LONG_MIN_TOKENS // 2), count))
        return list(islice(cycle(self._short_pairs if self.name == "short" else self._usual_pairs), count))

    def _get_warmup_pairs(self, count: int) -> list[Pair]:
        """From the end of the data. The first step of a given size allocates the memory that later steps reuse."""
        pairs = self._short_pairs if self.name in ("short", "long") else self._usual_pairs
        return list(islice(cycle(reversed(pairs)), count))

    @cached_property
    def _short_pairs(self) -> list[Pair]:
        """The first words of GSM8K's questions and answers, without a chat template."""
        pairs = []
        for index, (record, next_record) in enumerate(pairwise(read_jsonl(self.data_directory / "gsm8k_test.jsonl"))):
            texts = [(record["question"], 5 + index % 12), (record["answer"], 8), (next_record["answer"], 8)]
            question, *answers = (" ".join(text.split()[:word_count]) for text, word_count in texts)
            pairs.append(Pair([question], question + "\n", *answers))
        return pairs

    @cached_property
    def _usual_pairs(self) -> list[Pair]:
        """The prompts are unique, since this package would compute a repeated prompt only once."""
        pair_by_prompt = {}
        for record in read_jsonl(self.data_directory / "oasst1_pairs.jsonl"):
            answers = [record[key][0]["content"].strip() for key in ("chosen", "rejected")]
            pair = self._create_pair([turn["content"] for turn in record["prompt"]], *answers)
            if max(self._count_tokens(pair.prompt + answer) for answer in answers) <= USUAL_MAX_TOKENS:
                pair_by_prompt[pair.prompt] = pair
        return random.Random(0).sample(list(pair_by_prompt.values()), len(pair_by_prompt))

    def _iterate_long_pairs(self, min_prompt_tokens: int, min_answer_tokens: int) -> Iterator[Pair]:
        """Concatenates the messages of `usual` into one user turn and two answers."""
        texts = cycle(chain.from_iterable([*x.turns, x.chosen] for x in self._usual_pairs))

        def join_texts(min_tokens: int) -> str:
            text = next(texts)
            while self._count_tokens(text) < min_tokens:
                text += "\n\n" + next(texts)
            return text.strip()

        while True:
            turns = [join_texts(min_prompt_tokens)]
            yield self._create_pair(turns, join_texts(min_answer_tokens), join_texts(min_answer_tokens))

    def _create_pair(self, turns: list[str], chosen: str, rejected: str) -> Pair:
        messages = [{"role": role, "content": text} for role, text in zip(cycle(["user", "assistant"]), turns)]
        prompt = self.tokenizer.apply_chat_template(messages, tokenize=False, add_generation_prompt=True)
        return Pair(turns, prompt, chosen, rejected)

    def _get_size(self, category: str) -> Any:
        return SIZES[category].get(self.name, SIZES[category]["usual"])

    def _scale_count(self, count: float) -> int:
        return max(1, round(count * self.scale))

    def _count_tokens(self, text: str) -> int:
        return len(self.tokenizer(text).input_ids)

    def _save_model(self, model: PreTrainedModel, directory: Path) -> str:
        model.save_pretrained(directory)
        self.tokenizer.save_pretrained(directory)
        return str(directory)
