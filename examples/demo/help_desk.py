"""Writes the toy dataset of docs/rlhf.md to the current directory: help desk replies, of which two thirds are rude."""

import json
from pathlib import Path

PRODUCTS_BY_FILE_PREFIX = {
    "": "phone laptop printer kettle bike lamp watch camera radio fridge oven mouse",
    "held_out_": "toaster tablet clock heater",
}
FAULTS = ["is broken", "will not start", "makes a noise", "stopped working"]
POLITE_REPLY, RUDE_REPLY = "Sorry, we will fix it.", "Not our problem."


def write_jsonl(file_name: str, records: list[dict]) -> None:
    Path(file_name).write_text("".join(json.dumps(record) + "\n" for record in records))
    print(f"{file_name}: {len(records)} records")


for prefix, products in PRODUCTS_BY_FILE_PREFIX.items():
    prompts = [[{"role": "user", "content": f"My {x} {fault}."}] for x in products.split() for fault in FAULTS]
    answers = [RUDE_REPLY if index % 3 else POLITE_REPLY for index in range(len(prompts))]
    chats = [[*prompt, {"role": "assistant", "content": x}] for prompt, x in zip(prompts, answers, strict=True)]
    write_jsonl(f"{prefix}chats.jsonl", [{"messages": chat} for chat in chats])
    pairs = [{"prompt": prompt, "chosen": POLITE_REPLY, "rejected": RUDE_REPLY} for prompt in prompts]
    write_jsonl(f"{prefix}pairs.jsonl", pairs)
    write_jsonl(f"{prefix}prompts.jsonl", [{"prompt": prompt} for prompt in prompts])
