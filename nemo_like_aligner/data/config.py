"""The keys that select data sources and formats."""

import itertools
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from string import Formatter
from typing import Any, ClassVar

from pydantic import PositiveFloat, PositiveInt

from nemo_like_aligner.common import AtLeastTwo, BatchConfig, Config, Text, UserError, option, require_value, section
from nemo_like_aligner.data.dataset import Format
from nemo_like_aligner.data.formats import SFTFormat
from nemo_like_aligner.data.sources import Source
from nemo_like_aligner.data.tokenizer import Tokenizer

CHUNK_PLACEHOLDER = "CHUNK_ID"


@dataclass(frozen=True)
class Split:
    sources: list[Source]
    record_format: Format
    max_row_tokens: int | None = None  # None: the context length


class SourceConfig(Config):
    path: Text = option(..., "A file, or a dataset's directory or Hub id")
    # An int is not converted to float, since the resume fingerprint hashes its repr.
    weight: PositiveInt | PositiveFloat | None = option(None, "The source's relative weight in each epoch")
    max_samples: PositiveInt | None = option(None, "Maximum usable examples to read")
    fields: dict[str, str] = option({}, "Maps standard field names to the record's, as in {prompt: question}")
    split: Text = option("train", "The dataset's split")
    name: Text | None = option(None, "The dataset's configuration name")


class ChatPromptConfig(Config):
    system_turn_start: Text | None = option(None, r"System prefix; null: the model's, else <extra_id_0> (SFT: \x00)")
    turn_start: Text | None = option(None, r"Starts any other turn; null: the model's, else <extra_id_1> (SFT: \x11)")
    label_start: Text | None = option(None, r"Starts a label line; null: the model's, else <extra_id_2> (SFT: \x12)")
    end_of_turn: Text | None = option(None, "Ends a turn; null: the model's, else a newline")
    end_of_name: Text | None = option(None, "Follows the speaker's name; null: the model's, else a newline")


class RecordsConfig(Config):
    fields: dict[str, str] = option({}, "Maps standard field names to the record's, as in {prompt: question}")
    max_samples: PositiveInt | None = option(None, "Maximum usable examples to read from each source")
    chat: bool = option(False, "Renders plain prompts and answers as chat turns; records with turns always are")
    chat_prompt_tokens: ChatPromptConfig = section()

    def create_sources(self, entries: Any, key: str, split: str = "train", chunks: int | None = None) -> list[Source]:
        """`entries` is a path, or a list of paths and mappings. As in NeMo, a number weights the next entry."""
        shared = {"fields": self.fields, "max_samples": self.max_samples, "split": split.partition("_")[0]}
        sources, weight = [], None
        for entry in entries if isinstance(entries, list) else [entries]:
            if type(entry) in (int, float) and weight is None:
                weight = entry
                continue
            values = {"weight": weight, **shared, **(entry if isinstance(entry, dict) else {"path": str(entry)})}
            sources += _expand_chunks(Source(**dict(SourceConfig.validate_fields(values, key))), chunks)
            weight = None
        if weight is not None or len({source.weight is None for source in sources}) > 1:
            raise UserError(f"{key}={entries}: set a weight for every source, or for none")
        return sources


class DataConfig(RecordsConfig):
    seq_length: AtLeastTwo | None = option(None, "Maximum tokens in a row; null: model.encoder_seq_length")


class PrefixDataConfig(DataConfig):
    data_prefix: Any = option(None, "As in {train: [a.jsonl], validation: [b.jsonl]}; see docs/data.md")

    def create_splits(self, record_format: Format, chunk_counts: int | Mapping | None = None) -> dict[str, Split]:
        """A `test` split is accepted and not read."""
        prefix = self.data_prefix if isinstance(self.data_prefix, dict) else {}
        entries = {str(name): value for name, value in prefix.items() if value and name != "test"}
        if "train" not in entries or not all(name == "train" or name.startswith("validation") for name in entries):
            raise UserError('set "model.data.data_prefix={train: [train.jsonl], validation: [validation.jsonl]}"')
        splits = {}
        for name, value in entries.items():
            count = chunk_counts.get(name) if isinstance(chunk_counts, Mapping) else chunk_counts
            sources = self.create_sources(value, f"model.data.data_prefix.{name}", name, count)
            splits[name] = Split(sources, record_format)
        return splits


class SFTFileConfig(Config):
    file_path: Any = option(None, "One source, or a list; see docs/data.md")
    max_seq_length: AtLeastTwo | None = option(None, "Longer records are skipped; null: model.encoder_seq_length")
    prompt_template: Text = option("{input} {output}", "Joins the fields of an `input` and `output` record")
    label_key: Text = option("output", "The template's last field, which is trained")
    add_bos: bool = option(False, "Adds BOS, for a tokenizer that does not")
    add_eos: bool = option(True, "Adds EOS after a plain answer; a chat ends as its template says")

    def create_format(self, tokenizer: Tokenizer, *, as_chat: bool, last_answer_only: bool = False) -> SFTFormat:
        try:
            last_field = [name for _, name, _, _ in Formatter().parse(self.prompt_template)][-1]
        except ValueError:
            last_field = None
        if last_field != self.label_key:
            raise UserError(f"prompt_template={self.prompt_template!r} must end with the answer, {{{self.label_key}}}")
        common: dict = {"tokenizer": tokenizer, "as_chat": as_chat, "add_bos": self.add_bos, "add_eos": self.add_eos}
        record_format = SFTFormat(**common, template=self.prompt_template, label_key=self.label_key)
        return replace(record_format, last_answer_only=last_answer_only)


class SFTSplitConfig(SFTFileConfig, BatchConfig):
    pass


class FileDataConfig(DataConfig):
    train_ds: SFTSplitConfig = section()
    validation_ds: SFTSplitConfig = section()
    DEFAULTS: ClassVar = {
        **{f"train_ds.{name}": f"${{...{name}}}" for name in BatchConfig.KEYS},
        **{f"validation_ds.{x}": f"${{..train_ds.{x}}}" for x in SFTSplitConfig.KEYS if x != "file_path"},
    }

    def create_splits(self, create_format: Callable[[SFTSplitConfig], Format]) -> dict[str, Split]:
        require_value(self.train_ds.file_path or None, "model.data.train_ds.file_path", "the training data")
        splits = {}
        for name, config in (("train", self.train_ds), ("validation", self.validation_ds)):
            if config.file_path:
                sources = self.create_sources(config.file_path, f"model.data.{name}_ds.file_path", name)
                splits[name] = Split(sources, create_format(config), config.max_seq_length)
        return splits


def _expand_chunks(source: Source, count: int | None) -> list[Source]:
    """Replace CHUNK_ID by 0, 1, ...: `count` times, or for as long as the files exist."""
    if CHUNK_PLACEHOLDER not in source.path:
        return [source]
    candidates = (source.path.replace(CHUNK_PLACEHOLDER, str(index)) for index in itertools.count())
    existing = itertools.takewhile(lambda path: Path(path).expanduser().exists(), candidates)
    paths = [next(candidates), *(itertools.islice(candidates, count - 1) if count else existing)]
    return [replace(source, path=path, weight=source.weight and source.weight / len(paths)) for path in paths]
