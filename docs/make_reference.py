"""Writes docs/reference.md from the config classes."""

import re
from collections import defaultdict
from pathlib import Path
from statistics import mode

from nemo_like_aligner.config.schema import Option, format_value
from nemo_like_aligner.jobs.commands import get_commands

PAGE = Path(__file__).with_name("reference.md")
MIN_SHARING_COMMANDS, MIN_GROUP_KEYS = 3, 2
INTRODUCTION = """\
# Config reference

`make docs` generates this page from the config classes. [Commands and configuration](configuration.md) explains how to
set a key, and `nemo-like-aligner NAME --help` lists all keys of one command.

A command has the keys in its table, and those of the [shared groups](#shared-groups) that it links to. If both list a
key, the command's row applies. A default such as `${.name}` follows another key; each further dot goes up one level.
"""
# A command that contains another has that one's keys under a prefix.
NESTED_COMMANDS = {"actor.": "train_gpt_ppo_actor", "critic.": "serve_ppo_critic"}
Rows = dict[str, tuple[str, str]]  # key -> default and description


def format_table(rows: Rows) -> str:
    def escape_markdown(text: str) -> str:
        return re.sub(r"(`.*?`)|([<*\\])", lambda match: match[1] or f"\\{match[2]}", text).replace("|", r"\|")

    lines = [f"| `{key}` | `{default}` | {escape_markdown(text)} |\n" for key, (default, text) in rows.items()]
    return "| Key | Default | Description |\n| --- | --- | --- |\n" + "".join(lines)


def create_rows(options: dict[str, Option]) -> Rows:
    return {key: (format_value(option.default), option.description) for key, option in options.items()}


def group_shared_keys(rows_by_command: dict[str, Rows]) -> dict[tuple[str, ...], Rows]:
    """Group the keys by the commands that have them, each with its most common row."""
    groups: dict[tuple[str, ...], Rows] = defaultdict(dict)
    for key in sorted({key for rows in rows_by_command.values() for key in rows}):
        names = tuple(name for name, rows in rows_by_command.items() if key in rows)
        if len(names) >= MIN_SHARING_COMMANDS:
            groups[names][key] = mode(rows_by_command[name][key] for name in names)
    large_groups = [(names, rows) for names, rows in groups.items() if len(rows) >= MIN_GROUP_KEYS]
    return dict(sorted(large_groups, key=lambda group: -len(group[0])))


def render_page() -> str:
    commands = get_commands()
    rows_by_command = {name: create_rows(command.schema.options) for name, command in commands.items()}
    groups = group_shared_keys(rows_by_command)
    index = "".join(f"| [`{name}`](#{name}) | {command.description} |\n" for name, command in commands.items())
    parts = [INTRODUCTION, f"## Commands\n\n| Command | Description |\n| --- | --- |\n{index}"]
    for name, rows in rows_by_command.items():
        links, listed = [], {}
        for number, (names, shared_rows) in enumerate(groups.items(), 1):
            if name in names:
                links.append(f"[group {number}](#group-{number})")
                listed |= shared_rows
        for prefix, nested in NESTED_COMMANDS.items():
            if any(key.startswith(prefix) for key in rows):
                links.append(f"[`{nested}`](#{nested}) under `{prefix[:-1]}`")
                listed |= {prefix + key: row for key, row in rows_by_command[nested].items()}
        table = format_table({key: row for key, row in rows.items() if listed.get(key) != row})
        parts.append(f"### {name}\n\nIt also has the keys of {', '.join(links)}.\n\n{table}")
    parts.append("## Shared groups\n")
    parts += [f"### Group {number}\n\n{format_table(rows)}" for number, rows in enumerate(groups.values(), 1)]
    return "\n".join(parts)


if __name__ == "__main__":
    PAGE.write_text(render_page())
