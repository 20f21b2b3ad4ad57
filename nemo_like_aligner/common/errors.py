"""The exceptions that are shown without a traceback."""

# The phases of a rank, each with the remedy for running out of memory in it.
PHASES = {
    "loading the model": "raise model.tensor_model_parallel_size or model.pipeline_model_parallel_size, or use LoRA",
    "a training step": "lower model.micro_batch_size or model.encoder_seq_length, or set "
    "model.activations_checkpoint_granularity=full",
    "a forward pass": "lower forward_micro_batch_size or model.encoder_seq_length",
    "generation": "lower rollout_micro_batch_size or length_params.max_length, or set offload_adam_states=true",
    "saving": "raise model.tensor_model_parallel_size or model.pipeline_model_parallel_size",
}


class UserError(Exception):
    """An error in a config, file, request or server that the user can correct. The message names the remedy."""


class OutOfMemoryError(Exception):
    """Unlike a UserError, it is raised on one rank only, so the job cannot continue."""

    def __init__(self, phase: str) -> None:
        super().__init__(f"out of memory in {phase}: {PHASES[phase]}")
