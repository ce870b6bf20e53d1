"""Adds up the ranks with the MPI library that is named, which needs no compiler or headers this way.

With `abort` or `exit` after the name, rank 1 does that instead of taking part.
"""

import ctypes
import os
import sys

mpi = ctypes.CDLL(sys.argv[1], ctypes.RTLD_GLOBAL)
MPICH_HANDLES = {"comm_world": 0x44000000, "int": 0x4C000405, "op_sum": 0x58000003}


def handle(name):
    if "mpich" in sys.argv[1]:
        return MPICH_HANDLES[name]
    return ctypes.byref(ctypes.c_char.in_dll(mpi, f"ompi_mpi_{name}"))


def main():
    rank, total, world = ctypes.c_int(), ctypes.c_int(), handle("comm_world")
    mpi.MPI_Init(None, None)
    mpi.MPI_Comm_rank(world, ctypes.byref(rank))
    if rank.value == 1 and "abort" in sys.argv:
        mpi.MPI_Abort(world, 7)
    if rank.value == 1 and "exit" in sys.argv:
        os._exit(9)
    mpi.MPI_Allreduce(ctypes.byref(rank), ctypes.byref(total), 1, handle("int"), handle("op_sum"), world)
    os.write(1, f"rank {rank.value} on {os.uname().nodename} has {total.value}\n".encode())
    mpi.MPI_Finalize()


if __name__ == "__main__":
    main()
