"""Prints what DeepSpeed's own discovery makes of the step, with the sum of the ranks of such a world."""

import os

from deepspeed.comm.comm import mpi_discovery

mpi_discovery(verbose=False)
total = sum(range(int(os.environ["WORLD_SIZE"])))
os.write(1, f"rank {os.environ['RANK']} on {os.environ['PEERQ_NODE']} has {total}\n".encode())
