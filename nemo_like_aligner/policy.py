"""`Policy`: a language model for an agent's own loop, in this process or behind `serve_policy`."""

import functools
import hashlib
import itertools
import json
import os
import threading
import uuid
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any
from urllib.parse import urlsplit

import numpy as np
import torch
from torch import Tensor

from nemo_like_aligner.common import UserError
from nemo_like_aligner.jobs.commands import get_commands
from nemo_like_aligner.jobs.devices import create_job
from nemo_like_aligner.launch.cluster import RankInfo, get_rank_info
from nemo_like_aligner.serving import POLICY_MODEL, STATUS_MODEL
from nemo_like_aligner.serving.http import HttpClient

Text = str | Sequence[int]  # or its token ids
Context = Text | Sequence[dict[str, Any]]  # or chat messages
Numbers = Sequence[float] | Tensor | np.ndarray
_ENGINE_LOCK = threading.Lock()


class Policy:
    """See docs/agents.md. An invalid argument raises `UserError`, and changes nothing."""

    def __init__(self, send_request: Callable[[bytes], Any], client_id: str = "") -> None:
        self._send_request, self._update_ids = send_request, map(f"{client_id}-{{}}".format, itertools.count())

    @classmethod
    def load(cls, checkpoint: str | os.PathLike, *overrides: str) -> "Policy":
        """In this process, with `serve_policy`'s keys. Under torchrun, every rank must make the same calls."""
        config, _ = get_commands()["serve_policy"].load_config(overrides)
        job = create_job("serve_policy", config.model_copy(update={"checkpoint_path": os.fspath(checkpoint)}))
        if not get_rank_info() and max(config.model.model_parallel_size, config.trainer.devices or 1) > 1:
            raise UserError("one process has one device: use serve_policy and Policy.connect, or start with torchrun")
        with warnings.catch_warnings(action="ignore"):
            from nemo_like_aligner.jobs.serve import create_policy_service
            from nemo_like_aligner.serving.policy_server import create_operations

        rank_info = get_rank_info() or RankInfo(0, 1, 0, 1)
        distributed = _get_distributed_context(rank_info, job.devices[rank_info.local_rank % len(job.devices)])
        with _isolate_from_caller(distributed):
            service, reader = create_policy_service(job.config, distributed, None)

        def send_request(request: bytes) -> Any:
            with _isolate_from_caller(distributed):
                if len(set(distributed.all_gather_objects(hashlib.sha256(request).digest()))) > 1:
                    raise UserError("the ranks share one policy, but made different calls: use one seed on all ranks")
                name, arguments = reader.read(request)
                return create_operations(service)[name].run([arguments])[0]

        return cls(send_request)

    @classmethod
    def connect(cls, url: str, *, token: str | None = None, wait_s: float = 300, timeout_s: float = 6000) -> "Policy":
        """Wait up to `wait_s` for the server to start, and later up to `timeout_s` for each reply."""
        address = urlsplit(url if "//" in url else f"http://{url}")
        if address.scheme != "http" or not address.hostname or not address.netloc.rpartition(":")[2].isdigit():
            raise UserError(f"{url} is not an address such as http://127.0.0.1:5557")
        probe, client = (HttpClient(address.hostname, address.port or 0, x, token) for x in (wait_s, timeout_s))
        get_status = functools.partial(probe.infer, STATUS_MODEL, {"vocabulary_size": np.array([0])}, "status")
        status = json.loads(probe.await_server(get_status)[0][0])
        if POLICY_MODEL not in status["models"]:
            raise UserError(f"the server at {url} has {status['models']}, and no policy: start serve_policy")

        def send_request(request: bytes) -> Any:
            arrays = {"request": np.array([request], object)}
            return json.loads(client.infer(POLICY_MODEL, arrays, "reply", start_id=status["start_id"])[0][0])

        return cls(send_request, uuid.uuid4().hex)

    def score(self, contexts: Sequence[Context], candidates: Sequence[Sequence[Text]]) -> list[Tensor]:
        """For each context, the summed log-probability of each of its candidates."""
        return [torch.tensor(x) for x in self._call("score", contexts=contexts, candidates=candidates)]

    def generate(self, contexts: Sequence[Context], **options: Any) -> list[list[dict[str, Any]]]:
        """For each context, `num_samples` of {text, tokens, logprobs, ended}."""
        return self._call("generate", contexts=contexts, **options)

    def update(
        self,
        contexts: Sequence[Context],
        candidates: Sequence[Sequence[Text]],
        actions: Numbers,
        advantages: Numbers,
        old_logprobs: Numbers,
        **options: Any,
    ) -> dict[str, float]:
        """One clipped step. `actions` are indices, and `old_logprobs` their entries in `score(...).log_softmax(0)`."""
        columns: dict = {"actions": actions, "advantages": advantages, "old_logprobs": old_logprobs}
        columns["id"] = next(self._update_ids)
        return self._call("update", contexts=contexts, candidates=candidates, **columns, **options)

    def save(self, path: str | os.PathLike) -> str:
        """Write a Hugging Face model, or a PEFT adapter under LoRA, and return its path."""
        return self._call("save", path=os.fspath(path))

    def _call(self, name: str, **arguments: Any) -> Any:
        def convert_array(value: Any) -> Any:
            if not hasattr(value, "tolist"):
                raise UserError(f"{name} takes lists, strings, numbers, arrays and tensors, not {type(value).__name__}")
            return value.tolist()

        return self._send_request(json.dumps({"call": name, **arguments}, default=convert_array).encode())


@contextmanager
def _isolate_from_caller(distributed: Any) -> Iterator[None]:
    """Preserve the caller's RNG state, gradient mode and warning filters."""
    rng_state = torch.random.fork_rng([distributed.device] if distributed.device.type == "cuda" else [])
    no_warnings = warnings.catch_warnings(action="ignore")
    with _ENGINE_LOCK, rng_state, distributed.activate(), torch.inference_mode(False), torch.enable_grad(), no_warnings:
        yield


@functools.cache
def _get_distributed_context(rank_info: RankInfo, device: str) -> Any:
    """All policies of a process share it."""
    from nemo_like_aligner.distributed.context import DistributedContext, Supervisor

    def abort_job(message: str) -> Any:
        raise UserError(message)

    rendezvous = "env://" if rank_info.rank_count > 1 else ""
    rank, rank_count, _, _ = rank_info
    return DistributedContext(rank, rank_count, torch.device(device), rendezvous, Supervisor(abort_job))
