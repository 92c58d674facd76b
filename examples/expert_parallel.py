"""A mixture of experts split across ranks: two fused calls and one all-reduce each.

torchrun --nproc-per-node 2 --master-addr 127.0.0.1 examples/expert_parallel.py

With a GPU for each rank it uses NCCL. Otherwise it uses gloo, and ranks share a GPU or the CPU.
"""

import os

import torch
import torch.distributed as dist
from torch import Tensor

import cublaslt_py as lt

TOKENS, WIDTH, HIDDEN, EXPERTS, CHOICES = 48, 256, 512, 8, 2


def layer(x: Tensor, gate_up: Tensor, down: Tensor, experts: Tensor, shares: Tensor) -> Tensor:
    hidden = lt.routed_linear(x, gate_up, experts, epilogue="swiglu")
    # Partial sums are added before rounding.
    return lt.routed_linear(hidden, down, experts, combine=shares, out_dtype="fp32")


def main() -> None:
    gpus = torch.cuda.device_count()
    device = torch.device(f"cuda:{int(os.environ['LOCAL_RANK']) % gpus}" if gpus else "cpu")
    if gpus:
        torch.cuda.set_device(device)
    backend = "nccl" if gpus >= int(os.environ["LOCAL_WORLD_SIZE"]) else "gloo"
    dist.init_process_group(backend)
    rank, ranks = dist.get_rank(), dist.get_world_size()

    torch.manual_seed(0)  # every rank draws the same tokens and layer
    x = torch.randn(TOKENS, WIDTH).to(device, torch.bfloat16)
    router, gate_up, down = (
        (torch.randn(shape) / shape[-1] ** 0.5).to(device, torch.bfloat16)
        for shape in [(EXPERTS, WIDTH), (EXPERTS, 2 * HIDDEN, WIDTH), (EXPERTS, WIDTH, HIDDEN)]
    )
    scores, experts = (x @ router.T).float().topk(CHOICES)
    shares = scores.softmax(-1)

    # Each rank owns a run of experts. Counted from its first, the other ranks' ids are out of
    # range, and those give zeros. So nothing is masked, sorted or read by the host.
    first, end = EXPERTS * rank // ranks, EXPERTS * (rank + 1) // ranks
    y = layer(x, gate_up[first:end], down[first:end], experts - first, shares)
    dist.all_reduce(y)

    if rank == 0:
        whole = layer(x, gate_up, down, experts, shares)
        difference = (y - whole).norm() / whole.norm()
        print(f"{ranks} ranks on {device.type} over {backend}: {difference:.6f} from one rank")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
