"""The reward and critic servers: NeMo-Aligner's Triton models, backed by a local scorer and critic."""

from functools import partial

import numpy as np

from nemo_like_aligner.common import UserError
from nemo_like_aligner.distributed.context import DistributedContext
from nemo_like_aligner.rewards.scorer import LocalScorer
from nemo_like_aligner.serving.config import ServerConfig
from nemo_like_aligner.serving.endpoints import Endpoint, Parameters, Tensors
from nemo_like_aligner.serving.server import ONE_INTEGER, Server
from nemo_like_aligner.serving.wire import REWARD_MODEL, UPDATE_COLUMNS, Arrays, ModelStatus, RequestReader
from nemo_like_aligner.serving.work_queue import Operation
from nemo_like_aligner.training.critic import LocalCritic

ROW_INPUTS: dict = {"sentences": (bytes, (-1,)), "tokens": (np.int64, (-1,))}
ROW_INPUTS |= {"sequence_lengths": (np.int64, (-1,)), "add_EOS": (np.bool_, (1,))}
UPDATE_INPUTS: Tensors = {"tokens": (np.int64, (-1, -1)), **dict.fromkeys(UPDATE_COLUMNS, (np.float32, (-1, -1)))}
EXCEEDED_OUTPUT: Tensors = {"exceeded": (np.int32, (1,))}


class RewardServer(Server):
    def __init__(
        self,
        distributed: DistributedContext,
        config: ServerConfig,
        reader: RequestReader,
        scorer: LocalScorer | None,
        critic: LocalCritic | None = None,
        model_name: str = REWARD_MODEL,
    ) -> None:
        self.scorer, self.critic = scorer, critic
        self._last_update: tuple[object, Arrays | str] = (None, {})  # its key, and its response or error message
        create_row_endpoint = partial(Endpoint, batched=True, in_flight=config.max_concurrent_requests)
        operations, self._endpoints = {}, []
        if scorer:
            operations["rewards"] = Operation.from_batch_function(lambda batch: scorer.compute_rewards(batch).result())
            outputs = {"rewards": (np.float32, (scorer.engine.head_width,)), **EXCEEDED_OUTPUT}
            self._endpoints += [create_row_endpoint(model_name, self._handle_rewards, ROW_INPUTS, outputs)]
        if critic:
            operations |= {
                "values": Operation.from_batch_function(
                    lambda batch: critic.compute_values(batch).result(), per_token=True
                ),
                "train": Operation.from_request_function(lambda batch: critic.train_batch(batch).result()),
                "save": Operation.from_request_function(lambda args: critic.save(*args).result()),
                "restore": Operation.from_request_function(lambda args: critic.restore(*args).result()),
            }
            outputs = dict.fromkeys(["values", "rewards"] if scorer else ["values"], (np.float32, (-1,)))
            self._endpoints += [
                create_row_endpoint("critic_infer", self._handle_values, ROW_INPUTS, {**outputs, **EXCEEDED_OUTPUT}),
                Endpoint("critic_train", self._handle_train, UPDATE_INPUTS, {"loss_mean": (np.float32, (1,))}),
                Endpoint("critic_save", self._handle_save, {"dummy_var": ONE_INTEGER}, {"status": ONE_INTEGER}),
            ]
        super().__init__(distributed, config, reader, operations)

    def _get_model_status(self) -> ModelStatus:
        step, batch_size = (self.critic.engine.step_count, self.critic.batch_size) if self.critic else (None, None)
        fingerprint = self.scorer.fingerprint if self.scorer else None
        return {"reward_model": fingerprint, "step": step, "batch_size": batch_size}

    def _handle_rewards(self, request: Arrays, parameters: Parameters) -> Arrays:
        rows = self._reader.read_rows(request, chat=bool(parameters.get("chat")))
        rewards = self._queue.submit("rewards", rows.batch, exclusive=bool(parameters.get("alone")))
        return {"rewards": rewards.numpy(), "exceeded": rows.exceeded}

    def _handle_values(self, request: Arrays, parameters: Parameters) -> Arrays:
        rows = self._reader.read_rows(request, chat=bool(parameters.get("chat")))
        values = self._queue.submit("values", rows.batch, exclusive=(exclusive := bool(parameters.get("alone"))))
        response = {"values": rows.batch.pad_column(values, rows.width).numpy(), "exceeded": rows.exceeded}
        if self.scorer and not parameters.get("values_only"):
            response["rewards"] = self._queue.submit("rewards", rows.batch, exclusive=exclusive).numpy()
        return response

    def _handle_train(self, request: Arrays, parameters: Parameters) -> Arrays:
        """A repeated (run_id, update) gets the stored response. The endpoint has in_flight=1, so there is no race."""
        key = (parameters["run_id"], parameters.get("update")) if "run_id" in parameters else None
        if key is None or key != self._last_update[0]:
            assert self.critic
            if parameters.get("step", step := self.critic.engine.step_count) != step:
                cause = f"the critic is at step {step}, not {parameters['step']}: another client has trained it"
                raise UserError(f"{cause}. Restart the actor, which restores both from their last checkpoint")
            batch = self._reader.read_update(request)
            try:
                self._last_update = key, {"loss_mean": np.array(self._queue.submit("train", batch)[-1:], np.float32)}
            except UserError as error:
                count = self.critic.engine.step_count - step
                self._last_update = key, f"{error}; {count} earlier step(s) were applied" if count else str(error)
        if isinstance(response := self._last_update[1], str):
            raise UserError(response)
        return response

    def _handle_save(self, request: Arrays, parameters: Parameters) -> Arrays:
        """NeMo-Aligner's client sends no `step`, so it defaults to the critic's step count."""
        assert self.critic
        run_id, step = parameters.get("run_id"), parameters.get("step", self.critic.engine.step_count)
        if type(step) is not int or step < 0:
            raise UserError(f"the parameter `step` must be a non-negative integer, not {step!r:.100}")
        if parameters.get("restore"):
            self._queue.submit("restore", (run_id, step))
        else:
            retained_steps = [int(word) for word in str(parameters.get("keep", "")).split() if word.isdecimal()]
            self._queue.submit("save", (run_id, step, retained_steps))
        return {"status": np.zeros(1, np.int64)}
