"""The checks of `doctor` that start a server or ranks, with injected faults."""

import io
import signal
from contextlib import redirect_stdout

import pytest

from nemo_like_aligner.engine import attention, model
from nemo_like_aligner.launch.cluster import find_free_port
from nemo_like_aligner.tools.doctor import node, ranks
from nemo_like_aligner.tools.doctor.results import RANK_CHECKS, CheckReport
from tests.harness import run_on_ranks


def parse_results(output):
    return {line[9:23].strip(): (line[:8].strip(), line[24:]) for line in output.splitlines()}


def test_a_round_trip_is_silent_and_restores_the_signal_handler(capfd):
    handler = signal.getsignal(signal.SIGTERM)
    assert node.check_pytriton(find_free_port(), 60).status == "ok"
    assert capfd.readouterr() == ("", "")
    assert signal.getsignal(signal.SIGTERM) == handler


def disable_rope():
    attention._rotate = lambda x, cos, sin: x


def disable_norm_gradient_reduction():
    init = model.Model.__init__

    def init_without_sequence_parallel(self, *args):
        init(self, *args)
        for parameter in self.parameters():
            parameter.sequence_parallel = False

    model.Model.__init__ = init_without_sequence_parallel


def run_checks_with_fault(distributed, inject_fault, directory):
    inject_fault()
    with redirect_stdout(io.StringIO()) as output:
        ranks.run_rank_checks((True, CheckReport(directory)), distributed)
    return distributed.all_gather_objects(output.getvalue())


@pytest.mark.parametrize(
    ("inject_fault", "logprobs_status"), [(disable_rope, "FAILED"), (disable_norm_gradient_reduction, "ok")]
)
def test_a_faulty_backend_is_detected(inject_fault, logprobs_status, tmp_path):
    rank_0_output, rank_1_output = run_on_ranks(2, run_checks_with_fault, inject_fault, tmp_path)
    results = parse_results(rank_0_output)
    assert list(results) == list(RANK_CHECKS) and not rank_1_output
    assert [status for status, _ in results.values()] == ["ok", "ok", logprobs_status, "FAILED"]
    assert "differ from transformers'" in results["training step"][1]
