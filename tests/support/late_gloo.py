"""Three jobs on the ranks of one torchrun. Each ends while a gloo thread is still freeing a tensor,
which on a busy machine happens by chance."""

import faulthandler
import gc
import threading
import time
import weakref

import torch
import torch.distributed as dist

from support import TINY
from truestep.commands.cli import main

destroy, groups = dist.destroy_process_group, []


def destroy_while_freeing():
    tensor, is_freeing = torch.zeros(1), threading.Event()
    weakref.finalize(tensor, lambda: (is_freeing.set(), time.sleep(1)))
    dist.all_reduce(tensor, async_op=True)
    del tensor  # so that gloo's reference is the last
    is_freeing.wait()
    groups.append(weakref.ref(dist.group.WORLD))
    destroy()


if __name__ == "__main__":
    gc.freeze()
    faulthandler.dump_traceback_later(90, exit=True)
    dist.destroy_process_group = destroy_while_freeing
    for index, mode in enumerate(["ddp", "ddp", "zero"]):
        overrides = [*TINY, "device=cpu", "report=false", f"distributed={mode}"]
        assert main(["train", *overrides, f"hydra.run.dir=run{index}"], exiting=False) == 0
        if mode == "ddp":
            gc.collect()  # frees DDP at the worst moment
    assert groups[0]() is None, "a sweep would keep the threads and sockets of every trial"
