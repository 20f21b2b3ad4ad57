"""A real SLURM with two nodes on loopback, isolated from any SLURM installation on the machine."""

import os
import re
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path

import pytest

from nemo_like_aligner.launch.cluster import find_free_port

CONFIG = """
ClusterName=test
SlurmctldHost={host}(127.0.0.1)
SlurmctldPort={ports[0]}
SlurmUser=root
AuthInfo=socket={directory}/munge.socket,cred_expire=10
CommunicationParameters=NoCtldInAddrAny,NoInAddrAny
StateSaveLocation={directory}/state
SlurmdSpoolDir={directory}/spool-%n
SlurmctldPidFile={directory}/slurmctld.pid
SlurmdPidFile={directory}/slurmd-%n.pid
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SlurmdParameters=config_overrides
SchedulerType=sched/backfill
SchedulerParameters=bf_interval=1,sched_interval=1,batch_sched_delay=0
PreemptType=preempt/partition_prio
PreemptMode=REQUEUE
ReturnToService=2
MinJobAge=3600
NodeName=n1 NodeHostname={host} NodeAddr=127.0.0.1 Port={ports[1]} CPUs=4
NodeName=n2 NodeHostname={host} NodeAddr=127.0.0.1 Port={ports[2]} CPUs=4
PartitionName=normal Nodes=n1,n2 Default=YES PriorityTier=1 GraceTime=120
PartitionName=urgent Nodes=n1,n2 PriorityTier=2 PreemptMode=OFF
"""


def wait_until(condition, timeout_s=280):
    deadline = time.monotonic() + timeout_s
    while not (result := condition()):
        assert time.monotonic() < deadline, "timed out"
        time.sleep(0.5)
    return result


class Slurm:
    def __init__(self, config):
        self.environment = {"SLURM_CONF": str(config), "PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"}

    def __call__(self, *command, cwd=None, **variables):
        env = os.environ | self.environment | variables
        return subprocess.run(command, cwd=cwd, env=env, stdout=subprocess.PIPE, text=True, check=True).stdout.strip()

    def submit_job(self, directory, *arguments, **variables):
        return self("sbatch", "--parsable", *arguments, cwd=directory, **variables)

    def get_job_field(self, job, name):
        return re.search(rf"\b{name}=(\S*)", self("scontrol", "show", "job", job))[1]

    def wait_for_exit_code(self, job):
        def has_ended():
            state = self.get_job_field(job, "JobState")
            if state == "PENDING":  # the backfill scheduler runs only after a state change
                self("scontrol", "update", "PartitionName=urgent", "State=UP")
            return state in ("COMPLETED", "FAILED", "CANCELLED")

        wait_until(has_ended)
        return int(self.get_job_field(job, "ExitCode").partition(":")[0])


@pytest.fixture(scope="session")
def cluster():
    with ExitStack() as stack:
        directory = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        (directory / "munge.key").write_bytes(os.urandom(128))
        (directory / "munge.key").chmod(0o600)
        ports, host = [find_free_port() for _ in range(3)], socket.gethostname().partition(".")[0]
        (directory / "slurm.conf").write_text(CONFIG.format(host=host, directory=directory, ports=ports))
        slurm = Slurm(directory / "slurm.conf")

        def start_daemon(*command):
            daemon = stack.enter_context(subprocess.Popen(command, env=os.environ | slurm.environment))
            stack.callback(daemon.terminate)

        file_flags = [f"--{kind}-file={directory}/munge.{kind}" for kind in ("key", "pid", "seed")]
        start_daemon("munged", "-Ff", *file_flags, f"-S{directory}/munge.socket")
        wait_until((directory / "munge.socket").exists, 20)
        start_daemon("slurmctld", "-D")
        for node in ("n1", "n2"):
            start_daemon("slurmd", "-D", "-N", node)
        wait_until(lambda: slurm("sinfo", "-h", "-p", "normal", "-o", "%D %t") == "2 idle", 60)
        yield slurm


@pytest.fixture
def slurm(cluster):
    yield cluster
    cluster("scancel", "--user=root")
    wait_until(lambda: not cluster("squeue", "-h"), 90)
