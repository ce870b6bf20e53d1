"""Runs an array, a job of several ranks, or a job that checkpoints and is requeued, through submitit."""

import os
import subprocess
import sys
import time
from pathlib import Path

import submitit


def square(number):
    return number**2, submitit.JobEnvironment().array_task_id


def whereabouts():
    job = submitit.JobEnvironment()
    return job.global_rank, job.node, job.local_rank, job.num_tasks, job.hostnames[job.node] == os.environ["PEERQ_NODE"]


class Training:
    """Waits in its first run until it is interrupted."""

    def __call__(self, epoch=0):
        self.epoch = epoch + 1
        if epoch == 0:
            Path("training").touch()
            time.sleep(600)
        return self.epoch, os.environ["SLURM_RESTART_COUNT"]

    def checkpoint(self, *_):
        return submitit.helpers.DelayedSubmission(self, self.epoch)


def array(executor):
    executor.update_parameters(slurm_array_parallelism=3)
    jobs = executor.map_array(square, range(4))
    return [job.result() for job in jobs]


def ranks(executor):
    executor.update_parameters(nodes=2, tasks_per_node=2)
    return executor.submit(whereabouts).results()


def requeue(executor):
    job = executor.submit(Training())
    while not Path("training").exists():
        assert not job.done(), job.stderr()
        time.sleep(0.1)
    subprocess.run(["scancel", job.job_id, "--signal", "USR2"], check=True)
    result = job.result()
    while job.get_info(mode="force")["State"] != "COMPLETED":
        time.sleep(0.1)
    return result


def main():
    executor = submitit.AutoExecutor(folder="logs")
    assert executor.cluster == "slurm"
    executor.update_parameters(timeout_min=30, mem_gb=1, cpus_per_task=1)
    print({"array": array, "ranks": ranks, "requeue": requeue}[sys.argv[1]](executor))


if __name__ == "__main__":
    main()
