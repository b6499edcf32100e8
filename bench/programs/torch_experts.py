"""The mixture-of-experts layer in eager PyTorch, on its grouped product."""

from collections.abc import Callable
from typing import Any

import jax

from bench import pytorch


def call(top: int, weights: Any, x: jax.Array, *cotangent: jax.Array) -> Callable[[], Any]:
    """Returns a call of the layer, which also computes all gradients if there is a cotangent."""
    import torch

    own, tokens = jax.tree.map(
        lambda x: pytorch.tensor(x).requires_grad_(bool(cotangent)), (weights, x)
    )
    pulled = [*map(pytorch.tensor, cotangent)]

    def step() -> pytorch.Work:
        out = _layer(top, own, tokens)
        if pulled:
            torch.autograd.grad(out, [*own.values(), tokens], pulled)
        return pytorch.Work()

    return step


def _layer(top: int, weights: Any, x: Any) -> Any:
    import torch

    best, chosen = (x @ weights["router"]).float().topk(top)
    in_order, order = chosen.ravel().sort()
    experts = torch.arange(len(weights["down"]), device=x.device)
    ends = torch.searchsorted(in_order, experts, right=True, out_int32=True)
    rows = x.index_select(0, order // top)
    if "gate_up" in weights:
        gate, up = torch._grouped_mm(rows, weights["gate_up"], offs=ends).chunk(2, dim=-1)
    else:
        gate, up = (torch._grouped_mm(rows, weights[name], offs=ends) for name in ("gate", "up"))
    rows = torch._grouped_mm(torch.nn.functional.silu(gate) * up, weights["down"], offs=ends)
    shares = best.softmax(-1).to(x.dtype).ravel()[order, None]
    return torch.zeros_like(x).index_add(0, order // top, rows * shares)
