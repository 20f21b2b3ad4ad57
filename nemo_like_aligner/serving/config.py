"""The keys of a server, and of a trainer's connections to servers."""

from typing import Annotated

from pydantic import Field, NonNegativeInt, PositiveFloat, PositiveInt

from nemo_like_aligner.common.config import Config, Port, Text, option, section

Host = Annotated[str, Field(pattern=r"^[^/:]+$")]


class ServerConfig(Config):
    host: Text = option("127.0.0.1", "The listen address; any but loopback needs a secret in NEMO_LIKE_ALIGNER_TOKEN")
    port: Port = option(5555, "The listen port")
    max_concurrent_requests: PositiveInt = option(64, "Requests that can share a batch; the others wait")
    max_queue_delay_microseconds: NonNegativeInt = option(0, "Extra wait for requests to join a batch")


class AddressConfig(Config):
    ip: Host = option("127.0.0.1", "The server's host name or address, with no http:// or port")
    port: Port = option(5555, "The server's port")


class RemoteRewardConfig(Config):
    timeout_s: PositiveFloat = option(6000, "For a server's start and each reply; at most 120 if it is unresponsive")
    reward_model: AddressConfig = section()
    model_name: Text = option("reward_model", "The reward server's inference.model_name", key="reward_model.name")


class RemoteCriticConfig(RemoteRewardConfig):
    in_process: bool = option(False, "Runs the critic (keys under `critic`) on the actor's ranks, without a server")
    combine_rm_and_critic_server: bool = option(True, "The critic also returns rewards; false: `reward_model` does")
    critic: AddressConfig = section()
    infer_model: Text = option("critic_infer", "The server's model for values and rewards", key="critic.name.infer")
    train_model: Text = option("critic_train", "The server's model for updates", key="critic.name.train")
    save_model: Text = option("critic_save", "The server's model for checkpoints", key="critic.name.save")
