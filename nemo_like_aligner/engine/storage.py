"""Loads and saves weights, optimizer state and snapshots. All are stored unsharded, so any layout can load them."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import torch
import torch.distributed as dist
from torch import Tensor

from nemo_like_aligner.checkpoints import huggingface
from nemo_like_aligner.checkpoints.adapter import Adapter
from nemo_like_aligner.checkpoints.checkpoint import Checkpoint
from nemo_like_aligner.checkpoints.peft import write_peft
from nemo_like_aligner.checkpoints.tensor_files import TensorFiles, write_shards
from nemo_like_aligner.common import UserError
from nemo_like_aligner.common.files import RESUME_DIRECTORY, read_json, write_json
from nemo_like_aligner.distributed.context import DistributedContext
from nemo_like_aligner.engine.optimizer import STATE, Optimizer
from nemo_like_aligner.engine.shards import Shard
from nemo_like_aligner.models.spec import HEAD, HEAD_BIAS, TensorKey, TensorSlice

NamedTensors = Iterator[tuple[str, Tensor]]
OPTIMIZER_INDEX, SNAPSHOT_INDEX = Path(RESUME_DIRECTORY, "optimizer.json"), Path(RESUME_DIRECTORY, "snapshot.json")


@dataclass(frozen=True)
class ShardStorage:
    """The parameters of one rank. Every rank must call a save method, since it runs collectives."""

    distributed: DistributedContext
    shards: Sequence[Shard]
    trained: Sequence[Shard]  # a subset of `shards`

    def save_model(self, directory: Path, source: Checkpoint, dtype: torch.dtype) -> None:
        """One rank of each pipeline stage writes its tensors. The other TP ranks only take part in gathering."""
        groups = self.distributed.groups
        gathered = _gather_weights([] if groups.dp.rank() else self.shards)
        tensors = ((key, x) for key, x in gathered if key != HEAD_BIAS and not groups.tp.rank())
        prefix = f"model-stage{groups.pp.rank()}"
        files = self._write_collectively(tensors, lambda x: huggingface.write_weights(directory, prefix, source, x))
        head = self._gather_from_stages([shard for shard in self.shards if {HEAD, HEAD_BIAS} & shard.shapes.keys()])
        self.distributed.run_on_rank_zero(lambda: huggingface.write_model_files(directory, source, files, dtype, head))

    def save_adapter(self, directory: Path, source: Checkpoint, initial: Adapter) -> None:
        """Includes the adapter of `source`, if any, so that the result needs only the base model."""
        tensors = self._gather_from_stages(self.trained)
        self.distributed.run_on_rank_zero(
            lambda: write_peft(directory, source, initial.with_tensors(tensors).compose_with(source.adapter))
        )

    def save_optimizer(self, directory: Path, optimizer: Optimizer) -> None:
        dp_group = self.distributed.groups.dp

        def gather_state(index: int) -> NamedTensors:
            parameter = self.trained[index].parameter
            span, local_state = optimizer.get_state(parameter)
            for name in STATE:
                value = torch.zeros_like(parameter, dtype=torch.float32)
                if name in local_state:
                    value.view(-1)[span] = local_state[name]
                if dp_group.size() > 1:
                    dist.all_reduce(value.view(torch.int32), group=dp_group)  # an integer sum preserves -0.0
                yield name, value

        self._write_state(directory / OPTIMIZER_INDEX, gather_state, steps=optimizer.step_count)

    def load_optimizer(self, directory: Path, optimizer: Optimizer) -> None:
        optimizer.reset(read_json(directory / OPTIMIZER_INDEX)["steps"])
        read_shard = _create_reader(directory / OPTIMIZER_INDEX)
        for shard in self.trained:
            optimizer.set_state(shard.parameter, {name: read_shard(shard, name) for name in STATE})

    def save_snapshot(self, directory: Path, values: Sequence[Tensor]) -> None:
        self._write_state(directory / SNAPSHOT_INDEX, lambda index: iter([("snapshot", values[index])]))

    def load_snapshot(self, directory: Path, values: Sequence[Tensor]) -> None:
        read_shard = _create_reader(directory / SNAPSHOT_INDEX)
        for shard, value in zip(self.trained, values, strict=True):
            value.copy_(read_shard(shard, "snapshot"))

    def _write_state(self, index_path: Path, get_tensors: Callable[[int], NamedTensors], **entries: int) -> None:
        """`get_tensors(i)` have the shape of `trained[i]`. A stage's ranks take them round-robin, so that all write."""
        stage_group = self.distributed.groups.tp_dp_cp

        def gather_tensors() -> NamedTensors:
            for index, shard in enumerate(self.trained):
                for name, value in () if shard.is_tied_copy else get_tensors(index):
                    for key, tensor in shard.gather(value):
                        if index % stage_group.size() == stage_group.rank():
                            yield f"{key}.{name}", tensor.to("cpu", copy=True, memory_format=torch.contiguous_format)

        prefix = f"{index_path.stem}-rank{self.distributed.rank}"
        files = self._write_collectively(gather_tensors(), lambda x: write_shards(index_path.parent, prefix, x))
        contents = {**entries, "files": sorted(set(files.values()))}
        self.distributed.run_on_rank_zero(lambda: write_json(index_path, contents))

    def _write_collectively(self, tensors: Iterator, write: Callable[[Iterator], dict[str, str]]) -> dict[str, str]:
        """Each rank writes its `tensors`, whose iteration runs collectives. Returns name -> file, of all ranks."""
        try:
            outcome: dict[str, str] | OSError = write(tensors)
        except OSError as error:
            outcome = error
            for _ in tensors:  # the other ranks wait for this one in those collectives
                pass
        files: dict[str, str] = {}
        for rank_outcome in self.distributed.all_gather_objects(outcome):
            if isinstance(rank_outcome, OSError):
                raise rank_outcome
            files |= rank_outcome
        return files

    def _gather_from_stages(self, shards: Sequence[Shard]) -> dict[TensorKey, Tensor]:
        """For small tensors: every rank gets all of them."""
        tensors, groups = dict(_gather_weights(shards)), self.distributed.groups
        stages = self.distributed.all_gather_objects(tensors if groups.dp.rank() == groups.tp.rank() == 0 else {})
        return {key: x for stage in stages for key, x in stage.items()}


def load_weights(shards: Sequence[Shard], checkpoint: Checkpoint, overrides: Mapping[TensorKey, Tensor]) -> None:
    """Reads this rank's slices from `checkpoint`, or from the full tensors in `overrides`."""
    for shard in shards:

        def read_slice(key: TensorKey, index: TensorSlice, dtype: torch.dtype = shard.parameter.dtype) -> Tensor:
            return overrides[key][index] if key in overrides else checkpoint.read(key, index, dtype)

        # megatron-core marks sharded parameters only when it initializes them. Unmarked, they count as replicated,
        # and the gradient norm would include only the first rank's shard.
        shard.parameter.tensor_model_parallel = shard.axis is not None  # type: ignore[attr-defined]
        shard.parameter.data.copy_(shard.assemble(read_slice))


def _gather_weights(shards: Sequence[Shard]) -> Iterator[tuple[TensorKey, Tensor]]:
    for shard in shards:
        if not shard.is_tied_copy:
            yield from ((key, x.to("cpu", copy=True)) for key, x in shard.gather(shard.parameter.data))


def _create_reader(index_path: Path) -> Callable[[Shard, str], Tensor]:
    store = TensorFiles(index_path.parent / name for name in read_json(index_path)["files"])

    def read_shard(shard: Shard, name: str) -> Tensor:
        def read_slice(key: TensorKey, index: TensorSlice) -> Tensor:
            if f"{key}.{name}" not in store.names or store.shape(f"{key}.{name}") != shard.shapes[key]:
                raise UserError(f"{index_path.parent} has no {key}.{name} of shape {list(shard.shapes[key])}")
            return store.read(f"{key}.{name}", index)

        return shard.assemble(read_slice)

    return read_shard
