"""The keys and links in the docs, against the config classes and the files."""

import fnmatch
import re
import runpy
from pathlib import Path

import pytest

from nemo_like_aligner import UserError
from nemo_like_aligner.config.schema import format_value
from nemo_like_aligner.jobs.commands import get_commands

ROOT = Path(__file__).parents[3]
COMMANDS = get_commands()


def read_code_spans(page, heading):
    """From the table columns with this heading."""
    spans = []
    for table in re.findall(r"(?:^\|.*\n)+", (ROOT / f"docs/{page}.md").read_text(), re.MULTILINE):
        headings, _, *rows = [[cell.strip() for cell in line.split("|")] for line in table.splitlines()]
        if heading in headings:
            spans += [span for row in rows for span in re.findall("`(.*?)`", row[headings.index(heading)])]
    assert spans
    return spans


def test_the_reference_is_current():
    script = runpy.run_path(str(ROOT / "docs/make_reference.py"))
    assert script["PAGE"].read_text() == script["render_page"](), "run `make docs`"


@pytest.mark.parametrize("name", ["run_ppo", "train_gpt_sft", "generate"])
def test_each_documented_default_is_a_valid_override_with_no_effect(name):
    command = COMMANDS[name]
    overrides = [f"{key}={format_value(option.default)}" for key, option in command.schema.options.items()]
    overrides = [override for override in overrides if not override.startswith("prompt=")]
    assert command.load_config(overrides) == command.load_config([])


def test_every_key_has_a_description():
    assert [key for x in COMMANDS.values() for key, option in x.schema.options.items() if not option.description] == []


def test_the_migration_tables_name_existing_keys_and_commands():
    keys = {key for command in COMMANDS.values() for key in command.schema.options}
    assert [x for x in read_code_spans("migration", "Key") if not fnmatch.filter(keys, x.partition("=")[0])] == []
    assert set(read_code_spans("migration", "Command")) <= set(COMMANDS)


def test_each_documented_unsupported_override_raises():
    for override in read_code_spans("limits", "Refused"):
        with pytest.raises(UserError, match=override.partition("=")[0]):
            COMMANDS["train_gpt_sft"].load_config([override])


def test_links_lead_to_a_file_and_a_heading():
    broken = []
    for page in [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")]:
        for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
            target = page.parent / path if path else page
            headings = re.findall("^#+ (.*)", target.read_text(), re.MULTILINE) if anchor and target.exists() else []
            anchors = {re.sub(r"[^\w -]", "", x).lower().replace(" ", "-") for x in headings}
            if not target.exists() or (anchor and anchor not in anchors):
                broken.append(f"{page.name}: {path}#{anchor}")
    assert broken == []
    assert [x.name for x in ROOT.glob("docs/*.md") if f"(docs/{x.name}" not in (ROOT / "README.md").read_text()] == []
