"""Adds up the ranks that torchrun starts, with an all-reduce on CPU."""

import os

import torch
from torch import distributed


def main():
    distributed.init_process_group("gloo")
    rank = distributed.get_rank()
    total = torch.tensor(rank)
    distributed.all_reduce(total)
    os.write(1, f"rank {rank} on {os.environ['PEERQ_NODE']} has {total.item()}\n".encode())
    distributed.destroy_process_group()


if __name__ == "__main__":
    main()
