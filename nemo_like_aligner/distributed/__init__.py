"""Process groups, collectives, and the patches that megatron-core needs."""

from nemo_like_aligner.distributed.patches import hide_cuda_extensions

hide_cuda_extensions()
