"""Adds up the ranks with the MPI library that is named, which needs no compiler or headers this way.

With `abort` or `exit` after the name, rank 1 then does that, while the others wait for ever.
"""

import ctypes
import os
import sys
import time
from pathlib import Path

mpi = ctypes.CDLL(sys.argv[1], ctypes.RTLD_GLOBAL)
MPICH_HANDLES = {"comm_world": 0x44000000, "int": 0x4C000405, "op_sum": 0x58000003}


def handle(name):
    if "mpich" in sys.argv[1]:
        return MPICH_HANDLES[name]
    return ctypes.byref(ctypes.c_char.in_dll(mpi, f"ompi_mpi_{name}"))


def end_badly(rank, world):
    """The others leave the library first, or they would fail too, with statuses of their own."""
    size, mark = ctypes.c_int(), f"waits.{os.environ['PEERQ_JOB_ID']}."
    mpi.MPI_Comm_size(world, ctypes.byref(size))
    Path(f"{mark}{rank}").touch()
    while rank != 1 or len(list(Path().glob(f"{mark}*"))) < size.value:
        time.sleep(0.01)
    if sys.argv[2] == "abort":
        mpi.MPI_Abort(world, 7)
    os._exit(9)


def main():
    rank, total, world = ctypes.c_int(), ctypes.c_int(), handle("comm_world")
    mpi.MPI_Init(None, None)
    mpi.MPI_Comm_rank(world, ctypes.byref(rank))
    mpi.MPI_Allreduce(ctypes.byref(rank), ctypes.byref(total), 1, handle("int"), handle("op_sum"), world)
    if len(sys.argv) > 2:
        end_badly(rank.value, world)
    os.write(1, f"rank {rank.value} on {os.uname().nodename} has {total.value}\n".encode())
    mpi.MPI_Finalize()


if __name__ == "__main__":
    main()
