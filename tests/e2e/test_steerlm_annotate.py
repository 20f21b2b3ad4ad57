"""`attribute_annotate` against a real regression reward server."""

import signal
import time

import pytest
from transformers import AutoTokenizer

from nemo_like_aligner import cli
from nemo_like_aligner.common.errors import UserError
from nemo_like_aligner.data.steerlm_attributes import ATTRIBUTES, SYSTEM_PROMPT, create_chat_record
from nemo_like_aligner.launch.cluster import find_free_port
from tests.harness import get_layout_overrides, read_jsonl, start_script
from tests.models import compute_reference_rewards, make_model, make_sentences, write_records

HEADER = f"<extra_id_0>System\n{SYSTEM_PROMPT}\n"


def test_annotation_preserves_order_marks_long_conversations_and_resumes_after_sigkill(tmp_path):
    model, port, max_length = make_model(tmp_path / "m", labels=9, initializer_range=0.3), find_free_port(), 250
    records = [
        create_chat_record([("User", "hi", None), ("Assistant", text, "")]) | {"id": index}
        for index, text in enumerate(make_sentences(200, 1, 2))
    ]
    records[5] = create_chat_record(
        [("User", "hi", None), ("Assistant", "cat", ""), ("User", "dog " * 999, None), ("Assistant", "a", "humor:1")]
    )
    output = tmp_path / "out.jsonl"
    input_file = write_records(tmp_path / "in.jsonl", records)
    flags = ["--input-file", str(input_file), "--output-file", str(output), f"--port={port}"]
    overrides = [f"rm_model_file={model}", f"inference.port={port}", f"model.encoder_seq_length={max_length}"]
    annotator_log = tmp_path / "annotator.log"
    with (
        start_script("attribute_annotate", [*flags, "--batch-size=1"], annotator_log, ready="") as annotator,
        start_script("serve_reward_model", [*overrides, *get_layout_overrides("one")], tmp_path / "server.log"),
    ):
        while not output.exists() or len(output.read_bytes().splitlines()) < 9:
            assert annotator.poll() is None, annotator_log.read_text()
            time.sleep(0.005)
        annotator.send_signal(signal.SIGKILL)
        annotator.wait()
        output.write_bytes(output.read_bytes()[:-20])
        cli.run("attribute_annotate", flags)

    written, tokenizer = read_jsonl(output), AutoTokenizer.from_pretrained(model)
    texts = [
        f"{HEADER}<extra_id_1>User\nhi\n<extra_id_1>Assistant\n{record['conversations'][1]['value']}\n<extra_id_2>"
        for record in records
    ]
    for record, scores in zip(records, compute_reference_rewards(model, tokenizer(texts).input_ids), strict=True):
        values = scores.clamp(0, 4).round().int().tolist()
        record["conversations"][1]["label"] = ",".join(f"{k}:{x}" for k, x in zip(ATTRIBUTES, values, strict=True))
    records[5]["exceeded"] = [3]
    assert written == records and len({x["conversations"][1]["label"] for x in records}) > 5

    write_records(input_file, records[1:])
    with pytest.raises(UserError, match=r"record 1 of .* does not match"):
        cli.run("attribute_annotate", flags)
