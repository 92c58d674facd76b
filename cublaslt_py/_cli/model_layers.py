"""From a model's linear layers to those that a server runs: named, fused and split over GPUs."""

import re
from collections.abc import Iterable
from typing import NamedTuple

from .._errors import ArgumentError
from .._model.strided import ceil_div

TOWERS = {"vision_config", "audio_config"}  # the parts of a model that are left out


class Linear(NamedTuple):
    name: str  # at first its path in the model, or "lm_head"
    n: int
    k: int
    bias: bool
    layout: str = "nk"
    heads: int = 0  # for attention's output, the heads that it reads
    split: str = ""  # its entry in the model's own plan for tensor parallelism
    activated: bool = False
    experts: int | None = None
    top_k: int | None = None
    combine: bool = False
    epilogue: str | None = None  # the one that it takes by default


_ATTENTION = r"(self_|cross_)?att(n|ention)\.(\w+\.)?"
_MLP = r"((mlp|ffn|feed_forward|mixer)\.)?"
_SHARED = r"\bshared_experts?\."  # within the path of an MLP that every token takes beside experts
_ROUTER = r"(\w+\.)?(gate|router)(\.\w+)?"
# Every GPU runs these whole: a shared expert's weight, and latent attention's first projections.
_WHOLE = r"\w+\.(shared_expert_gate|q_a_proj|kv_a_proj_with_mqa)"
# By the path within a block. A layer that has no role is still listed, under that path.
_ROLES = {
    "q": rf"{_ATTENTION}(q|q_proj|q_lin|query|query_proj)|mixer\.q_proj",
    "k": rf"{_ATTENTION}(k|k_proj|k_lin|key|key_proj)|mixer\.k_proj",
    "v": rf"{_ATTENTION}(v|v_proj|v_lin|value|value_proj)|mixer\.v_proj",
    "qkv": rf"{_ATTENTION}(qkv_proj|query_key_value|c_attn|Wqkv)",
    "o": rf"{_ATTENTION}(o|o_proj|out_proj|out_lin|dense|c_proj|Wo)|mixer\.o_proj",
    "gate": rf"{_MLP}(gate_proj|w1)",
    "up": rf"{_MLP}((gate_)?up_proj|w3|fc1|fc_in|c_fc|dense_h_to_4h|lin1|Wi|intermediate\.dense)",
    "down": rf"{_MLP}(down_proj|w2|fc2|fc_out|c_proj|dense_4h_to_h|lin2|Wo|output\.dense)",
}


def served_layers(linears: Iterable[Linear], tp: int) -> list[Linear]:
    """Each distinct layer that one of `tp` GPUs runs."""
    blocks: dict[str, list[Linear]] = {}
    outside = []
    for x in linears:
        if match := re.fullmatch(r"(.*?\.\d+)\.(.+)", f".{x.name}"):
            blocks.setdefault(match[1], []).append(x._replace(name=match[2]))
        else:
            outside.append(x._replace(n=ceil_div(x.n, tp)) if x.name == "lm_head" else x)
    layers = [x for block in blocks.values() for x in _block(block, tp)] + outside
    if not layers:
        raise ArgumentError("the model has no linear layers.")
    for x in layers:
        if not all(0 < size < 2**31 for size in (x.n, x.k)):
            raise ArgumentError(f"{x.name} is {x.n} by {x.k}, but sizes go from 1 to 2^31 - 1.")
    return list(dict.fromkeys(x._replace(heads=0, split="") for x in layers))


def _block(linears: list[Linear], tp: int) -> list[Linear]:
    shared = {re.sub(_SHARED, "", x.name): x for x in linears if re.search(_SHARED, x.name)}
    paths, mlp = {x.name: x for x in linears}, ("gate", "up", "down")
    layers = []
    for part, roles, among, prefix in (
        (_attention, ("q", "k", "v", "qkv", "o"), paths, ""),
        (_mlp, mlp, paths, ""),
        (_mlp, mlp, shared, "shared_"),
    ):
        members = {
            role: x
            for role in roles
            for path, x in among.items()
            if re.fullmatch(_ROLES[role], path)
        }
        if served := part(members, tp):
            layers += [x._replace(name=prefix + x.name) for x in served]
            linears = [x for x in linears if x not in members.values()]
    routed = any(x.experts for x in linears)
    for x in linears:
        if x.experts:
            layers.append(_experts(x, tp))
        elif routed and re.fullmatch(_ROUTER, x.name):
            layers.append(x._replace(name="router"))
        else:
            layers.append(x if re.fullmatch(_WHOLE, x.name) else _by_plan(x, tp))
    return layers


def _attention(members: dict[str, Linear], tp: int) -> list[Linear]:
    """Empty unless the shapes bear out the names."""
    q, k, v, qkv, o = map(members.get, ("q", "k", "v", "qkv", "o"))
    if not o or not 0 < o.heads <= o.k or o.k % o.heads:
        return []
    if qkv and not (q or k or v) and qkv.n > o.k and (qkv.n - o.k) % 2 == 0:
        q, k, v = (qkv._replace(n=n) for n in (o.k, (qkv.n - o.k) // 2, (qkv.n - o.k) // 2))
    elif qkv:
        return []
    size = o.k // o.heads
    keys = [x for x in (k, v) if x]  # a block may use its keys as values, or another block's
    if not q or q.n % o.heads or any(x.n % size or x.n != keys[0].n for x in keys):
        return []
    kv_heads = keys[0].n // size if keys else o.heads
    if o.heads % tp or (kv_heads % tp and tp % kv_heads):
        raise ArgumentError(
            f"--tp {tp} cannot split {o.heads} attention and {kv_heads} key-value heads evenly."
        )
    inputs = [q._replace(name="q", n=q.n // tp)]
    inputs += [x._replace(name="k/v", n=max(kv_heads // tp, 1) * size) for x in keys]
    if k and v and len({(x.k, x.bias) for x in inputs}) == 1:
        inputs.append(q._replace(name="qkv", n=sum(x.n for x in inputs)))
    return [*inputs, o._replace(name="o", k=o.k // tp)]


def _mlp(members: dict[str, Linear], tp: int) -> list[Linear]:
    """Empty unless the shapes bear out the names."""
    gate, up, down = map(members.get, ("gate", "up", "down"))
    if not up or not down or (gate and (gate.n, gate.k, gate.bias) != (up.n, up.k, up.bias)):
        return []
    width = up.n + (gate.n if gate else 0)
    if width not in (down.k, 2 * down.k):
        return []
    inner = _inner_share(down.k, tp)
    layers = [down._replace(name="down", k=inner), up._replace(name="up", n=inner)]
    if width > down.k:
        layers.append(up._replace(name="gate_up", n=width // tp))
    return [*layers[:-1], layers[-1]._replace(activated=True)]


def _experts(x: Linear, tp: int) -> Linear:
    """Every GPU has a part of each expert."""
    if x.combine:
        return x._replace(name="experts_down", k=_inner_share(x.k, tp))
    if x.name.endswith("gate_up_proj"):
        return x._replace(name="experts_gate_up", n=2 * _inner_share(x.n // 2, tp), activated=True)
    return x._replace(name="experts_up", n=_inner_share(x.n, tp), activated=True)


def _inner_share(size: int, tp: int) -> int:
    if size % tp:
        raise ArgumentError(f"--tp {tp} cannot split an intermediate size of {size} evenly.")
    return size // tp


def _by_plan(x: Linear, tp: int) -> Linear:
    if x.split == "rowwise" and x.k % tp == 0:
        return x._replace(k=x.k // tp)
    if tp == 1 or (x.split == "colwise" and x.n % tp == 0):
        return x._replace(n=x.n // tp)
    raise ArgumentError(
        f"it is not known how --tp {tp} splits {x.name}. Run `profile --dry-run --csv FILE` "
        "without --tp, and edit the sizes in that file for --problems."
    )
