"""The generate command against transformers."""

import pytest
import torch
from torch.testing import assert_close
from transformers import AutoModelForCausalLM, AutoTokenizer

from nemo_like_aligner import cli
from nemo_like_aligner.common.errors import UserError
from tests.harness import LAYOUTS, get_layout_overrides, mark_slow_except, read_jsonl
from tests.models import compute_reference_logprobs, write_texts
from tests.reference import TEXTS


def run_generate(directory, tmp_path, *keys, layout="one", texts=TEXTS):
    output = tmp_path / f"{len(list(tmp_path.iterdir()))}.jsonl"
    source = [
        f"pretrained_checkpoint.restore_from_path={directory}",
        f"prompts_file={write_texts(tmp_path / 'in', texts)}",
    ]
    cli.run(
        "generate",
        [*source, f"output_file={output}", "length_params.max_length=40", *get_layout_overrides(layout), *keys],
    )
    return read_jsonl(output)


CASES = mark_slow_except(
    [(layout, model) for layout in LAYOUTS for model in ("policy", "untied_policy")],
    *[("one", "policy"), ("tp2", "untied_policy"), ("pp2", "policy")],
)


@pytest.mark.parametrize(("layout", "model"), CASES)
def test_greedy_text_and_logprobs_equal_transformers(layout, model, request, tmp_path):
    directory = request.getfixturevalue(model)
    keys = ["sampling_params.use_greedy=true", "sampling_params.repetition_penalty=1.3", "rollout_micro_batch_size=3"]
    records = run_generate(directory, tmp_path, *keys, layout=layout)
    reference, tokenizer = AutoModelForCausalLM.from_pretrained(directory), AutoTokenizer.from_pretrained(directory)
    for text, record in zip(TEXTS, records, strict=True):
        prompt = tokenizer(text, return_tensors="pt")
        row = reference.generate(**prompt, max_new_tokens=40, do_sample=False, repetition_penalty=1.3)[0]
        response = row[prompt.input_ids.shape[1] :]
        assert record["tokens"] == response.tolist()
        assert record["response"] == tokenizer.decode(response, skip_special_tokens=True)
        expected = compute_reference_logprobs(reference, row)[-len(response) :].gather(1, response[:, None])[:, 0]
        assert_close(torch.tensor(record["logprobs"]), expected, atol=1e-4, rtol=0)


def test_stop_strings_of_one_or_many_tokens_and_the_minimum_length(policy, tmp_path):
    tokenizer = AutoTokenizer.from_pretrained(policy)
    (unconstrained,) = run_generate(policy, tmp_path, texts=["the cat"])
    pieces = [tokenizer.decode([token]) for token in unconstrained["tokens"]]
    is_word = [piece.strip().isascii() and piece.strip().isalnum() for piece in pieces]
    index = next(x for x in range(3, 39) if all(is_word[x : x + 2]))
    for stop in (pieces[index], pieces[index] + pieces[index + 1]):
        length = next(n for n in range(41) if stop in tokenizer.decode(unconstrained["tokens"][:n]))
        key = f"sampling_params.end_strings=['<|endoftext|>','{stop}']"
        (stopped,) = run_generate(policy, tmp_path, key, texts=["the cat"])
        assert stopped["ended"] and stopped["tokens"] == unconstrained["tokens"][:length]
        (longer,) = run_generate(
            policy, tmp_path, key, f"length_params={{min_length: {length + 1}, max_length: 50}}", texts=["the cat"]
        )
        assert len(longer["tokens"]) > length


def test_a_prompt_is_passed_verbatim_and_an_output_file_is_never_replaced(policy, tmp_path):
    text = "a, b = [1]; ${oc.env:HOME} 'x'"
    keys = [f"pretrained_checkpoint.restore_from_path={policy}", f"prompt={text}", f"output_file={tmp_path / 'out'}"]
    cli.run("generate", [*keys, "chat=true", "num_samples=2", "length_params.max_length=3"])
    assert [record["prompt"] for record in read_jsonl(tmp_path / "out")] == [text, text]
    with pytest.raises(UserError, match="exists"):
        cli.run("generate", keys)
