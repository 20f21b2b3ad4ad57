"""The reward, critic and policy servers."""

from dataclasses import replace
from pathlib import Path

from nemo_like_aligner.data.tokenizer import Tokenizer
from nemo_like_aligner.distributed.context import DistributedContext
from nemo_like_aligner.inference.engine import ColocatedInferenceEngine
from nemo_like_aligner.jobs import scoring
from nemo_like_aligner.jobs.config import CriticJobConfig, PolicyJobConfig, RewardServerJobConfig
from nemo_like_aligner.jobs.model_setup import ModelSetup, create_optimizer_options, prepare_rank_model
from nemo_like_aligner.jobs.planning import check_memory_plan, fit_context_length
from nemo_like_aligner.serving.config import ServerConfig
from nemo_like_aligner.serving.environment import prepare_frontend_python
from nemo_like_aligner.serving.policy_server import PolicyServer
from nemo_like_aligner.serving.policy_service import PolicyService
from nemo_like_aligner.serving.policy_wire import CallReader
from nemo_like_aligner.serving.reward_server import RewardServer
from nemo_like_aligner.serving.triton import check_address
from nemo_like_aligner.serving.wire import RequestReader

ScoringJobConfig = RewardServerJobConfig | CriticJobConfig


def serve_reward_model(config: RewardServerJobConfig, distributed: DistributedContext) -> None:
    setup, reader = _prepare_scoring(config, distributed)
    scoring.require_head(setup.checkpoint)
    standardize = scoring.create_standardization(config.scoring, setup.checkpoint)
    engine = setup.create_engine(distributed, head_width=setup.checkpoint.head_width)
    scorer = scoring.create_scorer(engine, standardize)
    RewardServer(distributed, config.server, reader, scorer, model_name=config.model_name).serve()


def serve_critic(config: CriticJobConfig, distributed: DistributedContext) -> None:
    setup, reader = _prepare_scoring(config, distributed)
    RewardServer(distributed, config.server, reader, *scoring.create_critic(config, setup, distributed)).serve()


def serve_policy(config: PolicyJobConfig, distributed: DistributedContext) -> None:
    _prepare_frontend(config.server, distributed)
    service, reader = create_policy_service(config, distributed, Path(config.save_dir).expanduser().resolve())
    PolicyServer(config.server, service, reader).serve()


def create_policy_service(
    config: PolicyJobConfig, distributed: DistributedContext, save_directory: Path | None
) -> tuple[PolicyService, CallReader]:
    setup = prepare_rank_model(config, distributed)
    reader = create_request_reader(setup, setup.get_context_length())
    model = check_memory_plan(setup, distributed).create_engine(distributed)

    def prepare_training() -> None:
        trainable = replace(setup, requirements=replace(setup.requirements, is_trainable=True))
        model.set_cache_limit(check_memory_plan(trainable, distributed).options.cache_bytes)
        model.prepare_training(create_optimizer_options(config.optimizer, config.max_steps, config.gradient_clip_val))

    inference = ColocatedInferenceEngine(model)
    service = PolicyService(model, inference, reader.tokenizer, reader.context_length, prepare_training)
    return service, CallReader(reader, config.model.seed, save_directory)


def create_request_reader(setup: ModelSetup, context_length: int) -> RequestReader:
    return RequestReader(Tokenizer(setup.checkpoint), setup.checkpoint.spec.vocab_size, context_length)


def _prepare_scoring(config: ScoringJobConfig, distributed: DistributedContext) -> tuple[ModelSetup, RequestReader]:
    setup = scoring.merge_attributes(config.scoring, prepare_rank_model(config, distributed))
    _prepare_frontend(config.server, distributed)
    setup = check_memory_plan(fit_context_length(setup, distributed), distributed)
    return setup, create_request_reader(setup, setup.get_context_length())


def _prepare_frontend(config: ServerConfig, distributed: DistributedContext) -> None:
    """Raise address and installation errors before any weights load."""
    distributed.run_on_rank_zero(lambda: check_address(config.host, config.port))
    distributed.run_on_rank_zero(prepare_frontend_python)
