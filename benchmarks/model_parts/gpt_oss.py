"""One layer of gpt-oss's experts, whose activation runs in torch between our two calls."""

import copy
from functools import partial

import torch
from torch import Tensor, nn
from transformers.models.gpt_oss.modeling_gpt_oss import GptOssExperts

import cublaslt_py.torch as ltt
from harness.operands import normal
from harness.report import Table, attempt
from harness.timing import check, gpu_times
from model_parts import architectures

TOKENS = (1, 32, 256, 2048)
TOLERANCES = {None: 0.02, "int4": 0.3}
ROUTINGS = 4  # so that one token's experts do not stay in the L2 cache


def call(experts: nn.Module, implementation: str, *inputs: Tensor) -> Tensor:
    experts.config._experts_implementation = implementation
    return experts(*inputs)


@torch.no_grad()
def experts() -> None:
    config = architectures.gpt_oss_20b()
    with torch.device("cuda"):
        original = GptOssExperts(config).bfloat16()
    for weight in original.parameters():
        weight.normal_(std=0.02)

    def inputs(tokens: int) -> tuple[Tensor, ...]:
        scores = torch.rand(tokens, config.num_local_experts, device="cuda")
        shares, ids = scores.topk(config.num_experts_per_tok)
        return normal(tokens, config.hidden_size), ids, shares.bfloat16()

    table = Table("One layer of gpt-oss-20b's experts, by tokens", "weights")
    for weights, tolerance in TOLERANCES.items():
        converted = ltt.convert(copy.deepcopy(original), weights)
        for tokens in TOKENS:
            with attempt(f"{weights}, {tokens}"):
                cases = [inputs(tokens) for _ in range(ROUTINGS)]
                names = ("grouped_mm", "batched_mm") if tokens == 1 else ("grouped_mm",)
                peers = [[partial(call, original, name, *case) for case in cases] for name in names]
                ours = [partial(converted, *case) for case in cases]
                check(ours[0](), peers[0][0](), tolerance)
                mine, *theirs = gpu_times(ours, *peers)
                fastest = {"bf16 torch": min(theirs)}
                table.compare(weights or "bf16", size=tokens, ours=mine, peers=fastest)
