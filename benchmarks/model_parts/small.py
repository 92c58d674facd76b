"""Models and calls so small that the host sets their pace: eager, compiled and under autocast."""

import copy
from functools import partial
from typing import Any

import torch
import transformers
from torch import Tensor, nn
from torch.nn import functional

import cublaslt_py as lt
import cublaslt_py.torch as ltt
from figures.tables import verdict
from harness.operands import normal
from harness.report import Table, Time, attempt
from harness.timing import Call, check, host_times, looped
from model_parts import architectures

SENTENCES = (
    "A small model spends most of its time launching kernels, not running them.",
    "The ferry leaves at nine unless the wind turns.",
    "Why does bread go stale faster in the fridge?",
)
TOKENS = 16
ROWS, WIDTH, CHAIN = 8, 256, 32
TABLE = Table("Host time of small models", "model", "weights")


def host_duel(
    model: str, weights: str, ours: Call, peer: Call, each: int = 1, **notes: str
) -> None:
    """Both times are divided among the `each` things that a call does."""
    times = host_times({"ours": looped(ours), "torch": looped(peer)}, calls=10)
    mine, theirs = (Time.of([x / each for x in time.rounds]) for time in times.values())
    TABLE.compare(model, weights, ours=mine, peers={"torch": theirs}, notes=notes)


def embed(tokenizer: Any, model: nn.Module, sentence: str) -> Tensor:
    tokens = tokenizer(sentence, return_tensors="pt").to(model.device)
    return model(**tokens).last_hidden_state[0].mean(dim=0).cpu().float()


def minilm(source: str) -> None:
    tokenizer = transformers.AutoTokenizer.from_pretrained(source)
    original = transformers.AutoModel.from_pretrained(source).to("cuda", torch.float16).eval()
    title = "MiniLM, eager, from one sentence to its vector"
    before = partial(embed, tokenizer, original)
    for weights, target in ((None, 0.9999), ("int8", 0.999)):
        label = weights or "float16"
        with attempt(label):
            after = partial(embed, tokenizer, ltt.convert(copy.deepcopy(original), weights))
            with torch.inference_mode():
                cosines = [functional.cosine_similarity(after(s), before(s), 0) for s in SENTENCES]
                cosine = float(torch.stack(cosines).min())
                calls = partial(after, SENTENCES[0]), partial(before, SENTENCES[0])
                similar = verdict(f"{cosine:.6f} for {target}", cosine >= target)
                host_duel(title, label, *calls, cosine=similar)


def random_tokens(model: nn.Module) -> Tensor:
    return torch.randint(model.config.vocab_size, (1, TOKENS), device=model.device)


@torch.no_grad()
def compiled() -> None:
    torch.compiler.reset()  # or earlier scripts' graphs count towards its limit
    original = architectures.build(architectures.minilm(), torch.float16)
    tokens = random_tokens(original)
    peer = partial(torch.compile(original), tokens)
    for weights, tolerance in ((None, 0.01), ("int8", 0.05)):
        label = weights or "float16"
        with attempt(label):
            ours = partial(torch.compile(ltt.convert(copy.deepcopy(original), weights)), tokens)
            check(ours()[0], peer()[0], tolerance)
            host_duel(f"A 6-layer BERT under `torch.compile`, {TOKENS} tokens", label, ours, peer)


@torch.no_grad()
def autocast() -> None:
    def step(model: nn.Module, tokens: Tensor) -> Tensor:
        # Entered for each step, as a server would, so neither side keeps its cast weights.
        with torch.autocast(tokens.device.type, torch.bfloat16):
            return model(tokens, use_cache=False)[0]

    for label in ("float32", "bfloat16"):
        with attempt(label):
            original = architectures.build(architectures.small_llama(), getattr(torch, label))
            tokens = random_tokens(original)
            ours = partial(step, ltt.convert(copy.deepcopy(original)), tokens)
            peer = partial(step, original, tokens)
            check(ours(), peer(), 0.05)
            host_duel(f"A 4-layer Llama under bf16 autocast, {TOKENS} tokens", label, ours, peer)


@torch.no_grad()
def operator() -> None:
    x = normal(ROWS, WIDTH, dtype=torch.float16)
    chain = nn.Sequential(*(nn.Linear(WIDTH, WIDTH) for _ in range(CHAIN))).to(x)
    operands = x, chain[0].weight, chain[0].bias
    unused = (None,) * 5  # the addend and the scales
    calls = {
        "F.linear": partial(functional.linear, *operands),
        "`lt.linear`": partial(lt.linear, *operands),
        "`ltt.linear`": partial(ltt.linear, *operands),
        "the operator": partial(torch.ops.cublaslt_py.linear.default, *operands, *unused),
    }
    title = f"Host time of one call, {ROWS}x{WIDTH}x{WIDTH} in float16 with a bias"
    table = Table(title, "call")
    with attempt("eager"):
        for call in calls.values():
            check(call(), calls["F.linear"]())
        times = host_times({name: looped(call) for name, call in calls.items()})
        peer_time = times.pop("F.linear")
        for name, time in times.items():
            table.compare(name, ours=time, peers={"`F.linear`": peer_time})
    label = f"One layer of a compiled chain of {CHAIN}"
    with attempt(label):
        torch.compiler.reset()
        models = ltt.convert(copy.deepcopy(chain)), chain
        ours, peer = (partial(torch.compile(model, fullgraph=True), x) for model in models)
        check(ours(), peer())
        host_duel(label, "float16", ours, peer, each=CHAIN)
