import pytest
import torch
from torch.testing import assert_close
from transformers import AutoModelForCausalLM

from nemo_like_aligner import cli
from nemo_like_aligner.common.errors import UserError
from tests.harness import get_layout_overrides, read_jsonl
from tests.models import EOS, make_sentences, write_records


@torch.no_grad()
def test_top_logits_equal_transformers_and_a_rerun_appends_only_the_missing_records(policy, tmp_path):
    records = [{"input": text, "output": "good dog"} for text in ["a", "cat " * 999, *make_sentences(4, 2)]]
    output, source = tmp_path / "logits.jsonl", write_records(tmp_path / "sft.jsonl", records)
    overrides = [
        f"pretrained_checkpoint.restore_from_path={policy}",
        f"data.data.file_path={source}",
        f"output_path={output}",
    ]
    cli.run("compute_topk_logits", [*overrides, "top_k=200", "end_at_idx=3", *get_layout_overrides("tp2_pp2_sp")])
    output.write_bytes(output.read_bytes()[:-9])
    cli.run("compute_topk_logits", [*overrides, "top_k=200", *get_layout_overrides("one")])

    output_records, model = read_jsonl(output), AutoModelForCausalLM.from_pretrained(policy)
    assert [record["index"] for record in output_records] == [0, 2, 3, 4, 5]
    for record in output_records:
        assert record["labels"] == [*record["tokens"][1:], EOS] and sum(record["loss_mask"]) == 3
        logits = model(torch.tensor([record["tokens"]])).logits[0, -3:]
        logits -= logits.amax(1, keepdim=True)
        top_logits, ids, log_sum_exp = (
            torch.tensor(record[x][-3:]) for x in ("topk_logits", "topk_token_ids", "log_sum_exp_logits")
        )
        expected = [logits.topk(200).values, logits.gather(1, ids), logits.logsumexp(1)]
        assert_close([top_logits, top_logits, log_sum_exp], expected, atol=1e-4, rtol=0)
    with pytest.raises(UserError, match="another top_k"):
        cli.run("compute_topk_logits", [*overrides, "top_k=5"])
