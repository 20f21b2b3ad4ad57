"""The types and protocols through which algorithms use models."""

from nemo_like_aligner.core.batch import Batch, copy_to_device
from nemo_like_aligner.core.heads import LogProbsHead, OutputHead, Outputs, TopKHead, ValueHead
from nemo_like_aligner.core.inference import SamplingParams, StopCriteria
from nemo_like_aligner.core.metrics import Metrics, Timers, add_prefix, average_metrics, compute_statistics
from nemo_like_aligner.core.protocols import CheckpointInfo, Critic, Deferred, LossFunction, RankZeroRunner, TrainEngine
