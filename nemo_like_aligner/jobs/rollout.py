"""The rollout worker of an online algorithm, and its connections to reward models and a critic."""

import logging
from functools import partial
from typing import Annotated, Literal, NamedTuple

from pydantic import ConfigDict, Field

from nemo_like_aligner.common import Config, Text, UserError, option
from nemo_like_aligner.core.protocols import Critic, Scorer
from nemo_like_aligner.data.tokenizer import Tokenizer
from nemo_like_aligner.distributed.context import DistributedContext
from nemo_like_aligner.engine.engine import Engine
from nemo_like_aligner.inference.engine import ColocatedInferenceEngine
from nemo_like_aligner.jobs import scoring
from nemo_like_aligner.jobs.config import ActorCriticJobConfig, OnlineJobConfig
from nemo_like_aligner.jobs.model_setup import prepare_model
from nemo_like_aligner.jobs.run_ppo import nest_critic_directory
from nemo_like_aligner.jobs.serve import create_request_reader
from nemo_like_aligner.rewards.functions import FunctionRewards, load_reward_function
from nemo_like_aligner.rewards.sources import RewardSource, TokenRewards, WeightedRewards
from nemo_like_aligner.rollout.environments import EnvironmentPool
from nemo_like_aligner.rollout.episodes import EpisodeRunner, sum_turn_rewards
from nemo_like_aligner.rollout.worker import RolloutWorker
from nemo_like_aligner.serving.client import Connection, RemoteCritic, RemoteScorer, TextRewards
from nemo_like_aligner.serving.wire import REWARD_MODEL, Status
from nemo_like_aligner.training.checkpoint_manager import CheckpointManager

log = logging.getLogger(__name__)
USAGE = 'rewards is a list such as "[{server: true}, {function: my_rewards.py:score, weight: 0.5}]"'
type CriticModels = tuple[Critic, RewardModel | None]


class RewardEntry(Config):
    model_config = ConfigDict(extra="allow")  # a function's keyword arguments, or a server's model_name
    server: Literal[True] | Annotated[str, Field(pattern=r"^.+:\d+$")] | None = option(None, "true or 'host:port'")
    function: Text | None = option(None, "A registered name, path/to/file.py:name or module:name")
    name: Text | int | None = option(None, "Names the metric")
    weight: float = option(1.0, "Multiplies the reward")


class RewardModel(NamedTuple):
    scorer: Scorer
    status: Status
    label: str  # for error messages


class RolloutBuilder:
    """Loads user code before the weights, and connects to servers after them, since those load concurrently."""

    def __init__(self, config: OnlineJobConfig, distributed: DistributedContext, tokenizer: Tokenizer, max_tokens: int):
        self._config, self._distributed = config, distributed
        self._tokenizer, self._max_tokens = tokenizer, max_tokens  # of a sample
        self._sources: dict[str, tuple[float, RewardSource | RewardEntry]] = {}  # an entry is a server
        for values in config.get_reward_entries():
            self._add_source(RewardEntry.validate_fields(values, "rewards"))
        self.episode_runner, algorithm = None, config.algorithm
        if algorithm.environment.target:
            if "environment" in self._sources:
                raise UserError("rewards: the name `environment` is reserved; set another `name`")
            self._sources["environment"] = 1.0, sum_turn_rewards
            pool = EnvironmentPool(algorithm.environment, distributed.run_on_rank_zero)
            add_bos = algorithm.generation.sampling.add_bos
            self.episode_runner = EpisodeRunner(pool, tokenizer, algorithm.data.chat, add_bos)
        if not self._sources:
            raise UserError(USAGE)

    def build(self, actor: Engine, max_length: int, manager: CheckpointManager) -> tuple[RolloutWorker, Critic | None]:
        config, critic, combined, sources = self._config, None, None, {}
        if isinstance(config, ActorCriticJobConfig):
            is_combined = config.remote.combine_rm_and_critic_server and config.uses_default_server
            local = partial(self._create_local_critic, actor)
            critic, combined = (local if config.remote.in_process else self._connect_critic)(config, is_combined)
        for name, (weight, source) in self._sources.items():
            if isinstance(source, RewardEntry):
                model = combined if combined and source.server is True else self._connect_reward_model(source)
                manager.require_identity({f"reward model `{name}`": str(model.status["reward_model"])})
                source = self._create_model_source(model)
            sources[name] = weight, source
        sampling = config.algorithm.generation.create_sampling_params(self._tokenizer, max_length)
        inference = ColocatedInferenceEngine(actor)
        return RolloutWorker(inference, sampling, WeightedRewards(sources), self.episode_runner), critic

    def _add_source(self, entry: RewardEntry) -> None:
        options = entry.model_extra or {}
        if bool(entry.server) == bool(entry.function) or (entry.server and options.keys() - {"model_name"}):
            values = entry.model_dump(exclude_unset=True)
            raise UserError(f"{USAGE}; an entry has `function`, or `server` and any `model_name`, unlike {values}")
        name = str(entry.name or (entry.function or "server").rpartition(":")[2])
        if name in self._sources:
            raise UserError(f"two entries of rewards are named {name}: set `name` in one")
        source: RewardSource | RewardEntry = entry
        if entry.function:
            load = partial(load_reward_function, entry.function, options)
            source = FunctionRewards(name, load, self._tokenizer, self._distributed.run_on_rank_zero)
        self._sources[name] = entry.weight, source

    def _open_connection(self, host: str, port: int, *models: str) -> tuple[Connection, str]:
        connection = Connection(self._distributed, host, port, self._config.remote.timeout_s)
        connection.open(models, self._tokenizer)
        return connection, f"the server at {connection.address}"

    def _connect_reward_model(self, entry: RewardEntry) -> RewardModel:
        default, name = self._config.remote.reward_model, getattr(entry, "model_name", self._config.remote.model_name)
        host, _, port = (f"{default.ip}:{default.port}" if entry.server is True else str(entry.server)).rpartition(":")
        connection, label = self._open_connection(host, int(port), name)
        return RewardModel(RemoteScorer(connection, name), connection.status, label)

    def _create_model_source(self, model: RewardModel) -> RewardSource:
        scorer, status, label = model
        if isinstance(scorer, RemoteScorer) and not self._has_same_tokenizer(status):
            log.info("%s has another tokenizer, and gets the samples as text", label)
            return TextRewards(scorer.connection, scorer.model, self._tokenizer)
        self._check_compatibility(status, label)
        return TokenRewards(scorer, self._tokenizer, status["special_tokens"], status["context_length"])

    def _connect_critic(self, config: ActorCriticJobConfig, is_combined: bool) -> CriticModels:
        remote = config.remote
        address, names = remote.critic, (remote.infer_model, remote.train_model, remote.save_model)
        connection, label = self._open_connection(address.ip, address.port, *names, *[REWARD_MODEL] * is_combined)
        self._check_compatibility(connection.status, label)
        reward_model = RewardModel(RemoteScorer(connection, REWARD_MODEL), connection.status, label)
        return RemoteCritic(connection, *names), reward_model if is_combined else None

    def _create_local_critic(self, actor: Engine, config: ActorCriticJobConfig, is_combined: bool) -> CriticModels:
        """The actor's memory plan includes it."""
        values = {} if is_combined else {"trainer.ppo.combine_rm_and_critic_server": False}
        critic_config, distributed = nest_critic_directory(config).replace_values(values), self._distributed
        setup = prepare_model(critic_config, distributed.size, distributed.device.type, actor.options.layout)
        setup = scoring.merge_attributes(critic_config.scoring, setup)
        status = create_request_reader(setup, setup.get_context_length(capped=False)).get_status(len(self._tokenizer))
        self._check_compatibility(status, "the critic")
        scorer, critic = scoring.create_critic(critic_config, setup, distributed)
        status["reward_model"] = scorer.fingerprint if scorer else None
        return critic, RewardModel(scorer, status, "the critic") if scorer else None

    def _has_same_tokenizer(self, status: Status) -> bool:
        return status["tokenizer"] == self._tokenizer.compute_fingerprint(len(self._tokenizer))

    def _check_compatibility(self, status: Status, label: str) -> None:
        if not self._has_same_tokenizer(status):
            raise UserError(
                f"{label} has another tokenizer than the actor, and would misread its tokens. Start the critic from a "
                "model with the actor's vocabulary, and set combine_rm_and_critic_server=false for both roles"
            )
        if self._max_tokens > status["context_length"]:
            cause = f"samples can reach {self._max_tokens} tokens, but {label} accepts {status['context_length']}"
            raise UserError(f"{cause}: raise its model.encoder_seq_length, or lower length_params.max_length")
