"""A PyTorch job: `load.py GIB busy|idle|bug|fed`. It holds that much GPU memory until the file `stop-NAME` appears."""

import os
import pathlib
import sys
import time

import torch

gib, mode = int(sys.argv[1]), sys.argv[2]
name = os.environ.get("PEERQ_JOB_ID", "outsider")
held = [torch.arange(index, index + 2**28, dtype=torch.int32, device="cuda") for index in range(gib)]
ones = torch.ones(8192, 8192, dtype=torch.bfloat16, device="cuda")
assert (ones @ ones)[0, 0].item() == 8192
if mode == "bug":
    ones[torch.tensor([10**6], device="cuda")].sum().item()
if mode == "fed":
    # Its workers are forked, and so inherit the descriptors of the GPU.
    batches = iter(torch.utils.data.DataLoader(range(10**9), batch_size=4, num_workers=2, pin_memory=True))

steps = 0
while not pathlib.Path(f"stop-{name}").exists():
    if mode == "busy":
        assert sum(ones @ ones for _ in range(20))[0, 0].item() == 20 * 8192
    else:
        assert mode != "fed" or next(batches).cuda(non_blocking=True)[0].item() == 4 * steps
        time.sleep(0.05)
    steps += 1
    with open(f"steps-{name}", "a") as file:
        file.write(".")

for index, part in enumerate(held):
    assert part.sum().item() == sum((index, index + 2**28 - 1)) * 2**27
print(f"{gib} GiB intact after {steps} steps on GPU-{torch.cuda.get_device_properties(0).uuid}")
