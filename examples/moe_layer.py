"""A mixture-of-experts layer: a router and two fused calls, beside a plain loop over experts."""

import torch
from torch import Tensor, nn

import cublaslt_py.torch as ltt

TOKENS, WIDTH, HIDDEN, EXPERTS, CHOICES = 48, 256, 512, 8, 2


class MixtureOfExperts(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.router = nn.Linear(WIDTH, EXPERTS, bias=False)
        # In each expert, the gate's rows come first.
        self.gate_up = nn.Parameter(torch.randn(EXPERTS, 2 * HIDDEN, WIDTH) / WIDTH**0.5)
        self.down = nn.Parameter(torch.randn(EXPERTS, WIDTH, HIDDEN) / HIDDEN**0.5)

    def route(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """Each token's experts and their shares, both (TOKENS, CHOICES)."""
        scores, experts = self.router(x).float().topk(CHOICES)
        return experts, scores.softmax(-1)

    def forward(self, x: Tensor) -> Tensor:
        experts, shares = self.route(x)
        hidden = ltt.routed_linear(x, self.gate_up, experts, epilogue="swiglu")
        return ltt.routed_linear(hidden, self.down, experts, combine=shares)


def plain_loop(layer: MixtureOfExperts, x: Tensor) -> Tensor:
    experts, shares = layer.route(x)
    y = torch.zeros_like(x, dtype=torch.float64)
    for expert in range(EXPERTS):
        tokens, choices = torch.where(experts == expert)
        gate, up = (x[tokens].double() @ layer.gate_up[expert].double().T).chunk(2, dim=-1)
        result = (nn.functional.silu(gate) * up) @ layer.down[expert].double().T
        y[tokens] += shares[tokens, choices, None] * result
    return y


def main() -> None:
    device = "cuda" if torch.cuda.is_available() else "cpu"
    torch.manual_seed(0)
    layer = MixtureOfExperts().to(device, torch.bfloat16)
    x = torch.randn(TOKENS, WIDTH).to(device, torch.bfloat16)
    with torch.inference_mode():  # routed_linear has no gradient
        y, exact = layer(x), plain_loop(layer, x)
    print(f"layer: relative error {(y - exact).norm() / exact.norm():.4f} on {y.device}")


if __name__ == "__main__":
    main()
