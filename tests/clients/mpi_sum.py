"""Adds up the ranks with Open MPI's own library, which needs no compiler or headers this way."""

import ctypes
import os

mpi = ctypes.CDLL("libmpi.so.40", ctypes.RTLD_GLOBAL)


def handle(name):
    return ctypes.byref(ctypes.c_char.in_dll(mpi, f"ompi_mpi_{name}"))


def main():
    rank, total, world = ctypes.c_int(), ctypes.c_int(), handle("comm_world")
    mpi.MPI_Init(None, None)
    mpi.MPI_Comm_rank(world, ctypes.byref(rank))
    mpi.MPI_Allreduce(ctypes.byref(rank), ctypes.byref(total), 1, handle("int"), handle("op_sum"), world)
    os.write(1, f"rank {rank.value} on {os.environ['PEERQ_NODE']} has {total.value}\n".encode())
    mpi.MPI_Finalize()


if __name__ == "__main__":
    main()
