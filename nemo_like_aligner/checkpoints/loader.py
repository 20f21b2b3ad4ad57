"""Detecting the format of a source, and opening it as a Checkpoint."""

from dataclasses import dataclass, replace
from functools import cache, partial
from pathlib import Path

from nemo_like_aligner.checkpoints import huggingface, peft
from nemo_like_aligner.checkpoints.adapter import Adapter
from nemo_like_aligner.checkpoints.checkpoint import Checkpoint, StoredModel
from nemo_like_aligner.checkpoints.hub import fetch_directory
from nemo_like_aligner.checkpoints.nemo.archive import CONFIG_FILE, Archive
from nemo_like_aligner.checkpoints.nemo.lora import NemoAdapter, is_adapter
from nemo_like_aligner.checkpoints.nemo.model import NemoModel, read_vocabulary
from nemo_like_aligner.checkpoints.vocabulary import open_vocabulary
from nemo_like_aligner.common import UserError

StoredAdapter = peft.PeftAdapter | NemoAdapter


@dataclass(frozen=True)
class CheckpointOverrides:
    """The user's settings, which take precedence over the checkpoint's."""

    base_model: str | None = None
    tokenizer: str | None = None
    scale_rope: bool | None = None


def open_checkpoint(source: str, overrides: CheckpointOverrides = CheckpointOverrides()) -> Checkpoint:
    """A Hub id, a Hugging Face or PEFT directory, or a .nemo file or directory. An adapter is opened on its base."""
    stored = _detect_format(source)
    if not isinstance(stored, StoredAdapter):
        if overrides.base_model:
            raise UserError(f"model.base_model is the base of an adapter, but {source} is a full model: unset it")
        return _open_full_model(source, stored, overrides)

    name = overrides.base_model or stored.base_source
    try:
        base = _detect_format(name, None if overrides.base_model else stored.base_revision) if name else None
        if not name or not isinstance(base, Path | Archive):
            raise UserError(f"{name} is also an adapter" if name else "the adapter's config names none")
    except UserError as error:
        raise UserError(f"the base model of {source}: {error}; set model.base_model") from error
    if isinstance(base, Archive) and overrides.scale_rope is None:
        overrides = replace(overrides, scale_rope=stored.header.get("scale_rope"))
    model = _open_full_model(name, base, overrides, stored)
    expected_fingerprint = None if overrides.base_model else stored.header.get("base_fingerprint")
    if expected_fingerprint and expected_fingerprint != model.base.fingerprint:
        raise UserError(f"{name} has changed since {source} was trained on it: set model.base_model to the original")
    adapter, model = _read_adapter(stored, model)
    metadata = stored.header.get("facts", {} if adapter.head else model.metadata)
    is_nemo = model.is_nemo or isinstance(stored, NemoAdapter)
    return replace(model, source=source, metadata=metadata, is_nemo=is_nemo, adapter=adapter)


def open_adapter(source: str, base: Checkpoint, *, keep_tokenizer: bool = False) -> tuple[Adapter, Checkpoint]:
    """For further training. Also returns a copy of `base` with the adapter's tokenizer, metadata and pad id."""
    stored = _detect_format(source)
    if not isinstance(stored, StoredAdapter):
        raise UserError(f"{source} is a full model, not an adapter")
    if not keep_tokenizer:
        base = replace(base, load_vocabulary=cache(partial(stored.load_vocabulary, base.load_vocabulary)))
    return _read_adapter(stored, base.replace(metadata=base.metadata | stored.header.get("facts", {})))


def _read_adapter(stored: StoredAdapter, base: Checkpoint) -> tuple[Adapter, Checkpoint]:
    adapter = stored.read(base)
    return adapter, base.replace(pad_id=stored.header.get("pad_id", ...)) if adapter.head else base


def _detect_format(source: str, revision: str | None = None) -> Path | Archive | StoredAdapter:
    """Returns a Path for a Hugging Face model's directory."""
    path = Path(source).expanduser()
    if path.is_file() or (path / CONFIG_FILE).exists():
        archive = Archive(source)
        return NemoAdapter(archive) if is_adapter(archive) else archive
    directory = fetch_directory(source, revision=revision)
    if (directory / peft.CONFIG_FILE).exists():
        return peft.PeftAdapter(source, directory)
    if (directory / huggingface.CONFIG_FILE).exists():
        return directory
    nested = next((x for pattern in ("checkpoints/hf", "hf", "*.nemo") for x in directory.glob(pattern)), None)
    hint = f". Did you mean {nested}?" if nested else ""
    names = f"{huggingface.CONFIG_FILE}, {peft.CONFIG_FILE} or {CONFIG_FILE}"
    raise UserError(f"{source} is not a checkpoint: it has no {names}{hint}")


def _open_full_model(
    source: str, stored: Path | Archive, overrides: CheckpointOverrides, adapter: StoredAdapter | None = None
) -> Checkpoint:
    """`adapter` supplies the tokenizer, which determines the vocabulary size of a .nemo."""
    if isinstance(stored, Archive):
        load_base = partial(read_vocabulary, stored, overrides.tokenizer)
    else:
        load_base = partial(open_vocabulary, overrides.tokenizer or str(stored))
    load = cache(partial(adapter.load_vocabulary, load_base) if adapter and not overrides.tokenizer else load_base)
    if isinstance(stored, Archive):
        base: StoredModel = NemoModel(stored, load, overrides.scale_rope)
    elif overrides.scale_rope is None:
        revision = adapter.base_revision if adapter and not overrides.base_model else None
        base = huggingface.HuggingFaceModel(source, stored, revision)
    else:
        raise UserError(f"model.scale_positional_embedding is for a .nemo; {source} has rope_parameters in its config")
    return Checkpoint(source, base, base.config, base.spec, load, base.metadata, isinstance(stored, Archive))
