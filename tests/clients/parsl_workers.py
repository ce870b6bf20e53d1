"""Computes on a block of two nodes that Parsl submits and launches with srun, and then has it cancel the block."""

import os
import time

import parsl
from parsl.executors import HighThroughputExecutor
from parsl.jobs.states import JobState
from parsl.launchers import SrunLauncher
from parsl.providers import SlurmProvider


@parsl.python_app
def meet(number, folder):
    """Ends only once the other has begun, so that the two need a worker each."""
    import os
    import time

    os.mkdir(f"{folder}/begun{number}")
    while not os.path.exists(f"{folder}/begun{1 - number}"):
        time.sleep(0.1)
    return os.environ["PEERQ_NODE"]


def main():
    provider = SlurmProvider(nodes_per_block=2, init_blocks=1, max_blocks=1, launcher=SrunLauncher(), cmd_timeout=80)
    executor = HighThroughputExecutor(address="127.0.0.1", max_workers_per_node=1, provider=provider)
    with parsl.load(parsl.Config(executors=[executor], strategy="none", strategy_period=0.5)):
        nodes = {call.result() for call in [meet(number, os.getcwd()) for number in range(2)]}
        while [status.state for status in provider.status(list(provider.resources))] != [JobState.RUNNING]:
            time.sleep(0.1)
        print("ran on", len(nodes), "nodes")


if __name__ == "__main__":
    main()
