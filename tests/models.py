"""Tiny random models, for which transformers is the reference."""

import functools
import json
import random
import shutil

import torch
from peft import LoraConfig, get_peft_model
from safetensors.torch import load_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors, trainers
from transformers import (
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForSequenceClassification,
    PreTrainedTokenizerFast,
)

BOS, EOS = 0, 1
VOCAB = 301  # no TP size divides it, and it spans two sampling blocks
WORDS = ["the", "cat", "dog", "sat", "ran", "good", "bad", "over", "under", "quickly", "river", "stone", "and"]
LLAMA3_ROPE = {
    "rope_type": "llama3",
    "rope_theta": 500.0,
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 32,
}


def make_sentences(count, seed, max_word_count=12):
    rng = random.Random(seed)
    return [" ".join(rng.choices(WORDS, k=rng.randint(1, max_word_count))) for _ in range(count)]


def write_records(path, records):
    path.write_text("".join(json.dumps(record) + "\n" for record in records))
    return path


def write_texts(path, texts):
    return write_records(path, ({"text": text} for text in texts))


@functools.cache
def make_tokenizer(seed=0):
    """Adds BOS to a text, and uses EOS as the pad token."""
    backend = Tokenizer(models.BPE())
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(
        vocab_size=VOCAB, special_tokens=["<s>", "</s>"], initial_alphabet=alphabet, show_progress=False
    )
    backend.train_from_iterator(make_sentences(200, seed), trainer)
    backend.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", BOS)])
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=backend, bos_token="<s>", eos_token="</s>", pad_token="</s>")
    tokenizer.chat_template = "<s>{% for m in messages %}[{{ m.role }}] {{ m.content }}</s>{% endfor %}"
    tokenizer.chat_template += "{% if add_generation_prompt %}[assistant]{% endif %}"
    return tokenizer


ROTARY = {"intermediate_size": 48, "num_key_value_heads": 2}
FAMILIES = {
    "llama": ROTARY,
    "mistral": {**ROTARY, "sliding_window": 7, "tie_word_embeddings": False},
    "qwen2": {**ROTARY, "use_sliding_window": True, "sliding_window": 40, "max_window_layers": 0},
    "qwen3": {**ROTARY, "head_dim": 16},
    "nemotron": {**ROTARY, "tie_word_embeddings": False},
    "gpt2": {"n_inner": 48, "resid_pdrop": 0.0, "embd_pdrop": 0.0, "attn_pdrop": 0.0},
}


def make_model(directory, family="llama", *, labels=0, seed=0, tokenizer_seed=0, shard_size="1GB", **changes):
    settings = {
        "vocab_size": VOCAB,
        "hidden_size": 32,
        "num_hidden_layers": 4,
        "num_attention_heads": 4,
        "max_position_embeddings": 256,
        "tie_word_embeddings": True,
        "initializer_range": 0.15,
        "bos_token_id": BOS,
        "eos_token_id": EOS,
        "pad_token_id": EOS,
        "num_labels": labels or 2,
    }
    torch.manual_seed(seed)
    model_class = AutoModelForSequenceClassification if labels else AutoModelForCausalLM
    model = model_class.from_config(AutoConfig.for_model(family, **settings | FAMILIES.get(family, ROTARY) | changes))
    with torch.no_grad():
        model.get_input_embeddings().weight[EOS].normal_(0, 0.15)  # transformers zeroes the pad row
        for name, parameter in model.named_parameters():
            if parameter.ndim == 1:  # norms of ones and biases of zeros would hide swapped tensors
                parameter += 0.1 * torch.randn_like(parameter) - int(family == "nemotron" and name.endswith("weight"))
    model.save_pretrained(directory, max_shard_size=shard_size)
    make_tokenizer(tokenizer_seed).save_pretrained(directory)
    return directory


def make_adapter(directory, base, **settings):
    """Without a tokenizer, and with a nonzero B."""
    torch.manual_seed(1)
    config = {"r": 4, "lora_alpha": 6, "target_modules": "all-linear", "init_lora_weights": False, **settings}
    get_peft_model(
        AutoModelForCausalLM.from_pretrained(base), LoraConfig(task_type="CAUSAL_LM", **config)
    ).save_pretrained(directory)
    return directory


def copy_without_weights(source, target):
    return shutil.copytree(source, target, ignore=shutil.ignore_patterns("*.safetensors"))


def edit_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def read_weights(directory):
    return {name: x for path in directory.glob("*.safetensors") for name, x in load_file(path).items()}


def compute_reference_logprobs(model, row, temperature=1.0):
    """[len(row) - 1, V] log-probs of the next token."""
    return (model(torch.as_tensor(row)[None]).logits[0, :-1] / temperature).log_softmax(-1)


@torch.no_grad()
def compute_reference_rewards(directory, rows):
    model = AutoModelForSequenceClassification.from_pretrained(directory, dtype=torch.float32)
    return torch.cat([model(torch.as_tensor(row)[None]).logits for row in rows])


def make_steerlm2_records(texts):
    return [
        {
            "prompt_turns": [{"from": "User", "value": text}],
            "label": "quality:4",
            "responses": [
                {"from": "Assistant", "value": word, "log(P(a|x,y))": logprob, "log(P(y|x))": -3, "log(Q(y|a,x))": -2}
                for word, logprob in [("good", -0.1), ("bad dog", -4), ("stone", -1)][: 2 + index % 2]
            ],
        }
        for index, text in enumerate(texts)
    ]
