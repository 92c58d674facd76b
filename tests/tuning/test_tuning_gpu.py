import json
import random

import pytest
from support.backends import on_hopper
from support.processes import run_python

import cublaslt_py as lt
from cublaslt_py._cli import main, profiler
from cublaslt_py._providers.cublaslt.table import CublasTable
from cublaslt_py._tuning import results, state, tuner

pytestmark = pytest.mark.gpu

NEW_PROCESS = """
import os, sys
import cublaslt_py as lt
from cublaslt_py._cli.cases import Case
from cublaslt_py._cli.problems import plan_of
from cublaslt_py._tuning import choose

print(lt.load_tuning(sys.argv[1]), flush=True)
if os.fork() == 0:
    print(choose(plan_of(Case(m=300, n=512, k=1024), 0), capturing=False).algo, flush=True)
    os._exit(0)
sys.exit(os.waitstatus_to_exitcode(os.wait()[1]))
"""


@pytest.fixture
def layer(torch):
    x, weight = (torch.randn(rows, 1024, device="cuda").bfloat16() for rows in (300, 512))
    return x, weight / 32


@pytest.fixture
def stored(layer, tmp_path):
    """A file whose winner is not the default, whatever the timings would say."""
    plan = lt.plan(*layer, transpose_b=True)
    winner = plan.algorithms()[1]
    entry = results.Finding(*results.key_of(plan.problem), winner, 5.0, plan.algo, 10.0)
    results.merge(tmp_path / "tuning.json", [entry])
    return tmp_path / "tuning.json", winner


def assert_linear(torch, x, weight, **options):
    exact = x.double() @ weight.double().T
    exact = exact.relu() if options.get("epilogue") else exact
    torch.testing.assert_close(
        lt.linear(x, weight, **options).double(), exact, rtol=1e-2, atol=1e-2
    )


def test_a_block_tunes_saves_and_uses_its_winner(torch, layer, tmp_path):
    default = lt.plan(*layer, transpose_b=True).algo
    with lt.autotune(tmp_path / "tuning.json", seconds=1):
        assert_linear(torch, *layer)
    [entry] = results.read(tmp_path / "tuning.json")
    assert (entry.m, entry.default) == (300, default)
    assert entry.algo == default or entry.gain > 1.019
    assert lt.plan(*layer, transpose_b=True).algo == entry.algo
    misses = lt.stats()["plan_misses"]
    assert_linear(torch, *layer)
    assert lt.stats()["plan_misses"] == misses


def test_quantized_weights_are_tuned_among_the_tile_kernels_settings(torch, layer, tmp_path):
    if not on_hopper():
        pytest.skip("the tile kernel needs Hopper")
    x, weight = layer[0], (layer[1] * 64).to(torch.int8)
    with lt.autotune(tmp_path / "tuning.json", seconds=3):
        result = lt.linear(x, weight, out_dtype="fp32")
    torch.testing.assert_close(result, x.float() @ weight.float().T, rtol=1e-4, atol=1e-3)
    [entry] = results.read(tmp_path / "tuning.json")
    assert entry.default.provider == "tile"
    assert lt.plan(x, weight, transpose_b=True, out_dtype="fp32").algo == entry.algo


def test_a_stale_winner_never_gives_a_wrong_result(torch, layer, stored):
    (x, weight), (path, winner) = layer, stored
    assert lt.load_tuning(path) == 1
    assert lt.plan(x, weight, transpose_b=True).algo == winner
    assert lt.plan(x.view(3, 100, 1024), weight, transpose_b=True).algo == winner
    buffer = torch.randn(320 * 1040, device="cuda").bfloat16()
    padded = [buffer.as_strided((300, 1024), (1024 + pad, 1)) for pad in (1, 8)]
    shifted = [buffer.as_strided((300, 1024), (1024, 1), offset) for offset in (1, 4, 8)]
    neighbours = [buffer.as_strided((m, 1024), (1024, 1)) for m in (257, 299, 320)]
    for other in (x, *padded, *shifted, *neighbours):
        assert_linear(torch, other, weight)
    assert_linear(torch, x, weight, epilogue="relu")
    assert_linear(torch, x, weight, precision="fast")


def test_a_new_process_loads_results_and_can_still_fork(stored):
    done = run_python("-c", NEW_PROCESS, stored[0])
    assert (done.returncode, done.stdout) == (0, f"1\n{stored[1]}\n"), done.stderr


def test_tuning_in_place_adds_once(torch):
    ones, out = (torch.ones(64, 64, device="cuda") for _ in range(2))
    with lt.autotune(seconds=0.2):
        lt.matmul(ones, ones, addend=out, out=out)
    assert (out == 65).all()


@pytest.mark.parametrize("dtype", ["float32", "float64", "complex64"])
def test_listing_does_not_try_every_value_of_a_huge_custom_option(torch, monkeypatch, dtype):
    checked, valid = [], CublasTable._valid

    def counting(provider, configs):
        checked.append(len(configs := list(configs)))
        assert sum(checked) < 200_000
        return valid(provider, configs)

    monkeypatch.setattr(CublasTable, "_valid", counting)
    ones = torch.ones(64, 64, dtype=getattr(torch, dtype), device="cuda")
    assert len(lt.plan(ones, ones).algorithms()) > 1


def test_batch_invariant_rows_keep_their_bits_when_tuned(torch, layer):
    (x, weight), options = layer, {"batch_invariant": True, "out_dtype": "fp32"}
    untuned = lt.linear(x, weight, **options)
    with lt.autotune(seconds=0.5):
        assert torch.equal(lt.linear(x, weight, **options), untuned)
    plan = lt.plan(x[:7], weight, transpose_b=True, **options)
    for algo in random.Random(0).sample(table := plan.algorithms(), min(len(table), 50)):
        assert torch.equal(lt.linear(x[:7], weight, algo=algo, **options), untuned[:7]), algo


def test_nothing_is_tuned_during_a_capture(torch, layer, monkeypatch):
    tuned, tune = [], tuner.tune
    monkeypatch.setattr(tuner, "tune", lambda *given: tuned.append(given) or tune(*given))
    graph, out = torch.cuda.CUDAGraph(), layer[0].new_zeros(300, 512)
    with lt.autotune(seconds=0.1):
        with torch.cuda.graph(graph):
            lt.linear(*layer, out=out)
        assert not tuned
        eager = lt.linear(*layer)
    assert len(tuned) == 1
    graph.replay()
    torch.testing.assert_close(out, eager, rtol=2e-2, atol=2e-2)


@pytest.mark.parametrize("fault", ["narrow sums", "dropped tail of K"])
def test_the_algorithms_offered_sum_all_of_k_in_float32(torch, fault):
    """Every way of splitting and reducing K, and a sample of the thousands of tile variants."""
    if fault == "narrow sums":
        a = torch.full((16, 16384), 8.0, dtype=torch.float16, device="cuda")
        b, out_dtype, expected = a.T.contiguous(), torch.float16, 0
        b[8192:] = -8
    else:
        a, b = (torch.ones(rows, 12104, dtype=torch.float16, device="cuda") for rows in (1, 16))
        b, out_dtype, expected = b.T, torch.float32, 12104
    table = lt.plan(a, b, out_dtype=out_dtype).algorithms()
    shuffled = random.Random(0).sample(table, len(table))
    ways = {
        (x.id, x.stages, x.split_k, x.reduction): x for x in shuffled if x.provider == "cublaslt"
    }
    algos = [table[0], *ways.values(), *[x for x in shuffled if x.provider == "cublaslt"][:200]]
    for provider in ("decode", "tile"):
        algos += [x for x in shuffled if x.provider == provider][:2]
    outs = torch.full((len(algos), len(a), 16), torch.nan, dtype=out_dtype, device="cuda")
    for algo, out in zip(algos, outs, strict=True):
        lt.matmul(a, b, out=out, algo=algo)
    right = (outs == expected).flatten(1).all(1).tolist()
    assert [algo for algo, passed in zip(algos, right, strict=True) if not passed] == []


def test_profile_verifies_and_times_every_kind_of_problem(tmp_path):
    (tmp_path / "list.csv").write_text(
        "m,n,k,batch,dtype,weight_dtype,layout,scales,bias,epilogue,zero_points\n"
        "300,4096,1024,,bf16,,,,yes,gelu,\n"
        "33,130,77,3,fp16,,kn,,,swiglu,\n"
        "64,256,512,,fp8,,,channel,yes,,\n"
        "64,256,512,,int8,,,,,,\n"
        "64,256,512,,bf16,fp4,,block,,,\n"
        "8,256,512,,bf16,uint4,,block,,,uint8\n"
        "64,64,64,,fp32,,,,,relu,\n"
    )
    rows_file = tmp_path / "rows.json"
    options = [f"--problems={tmp_path}/list.csv", "--algorithms=suggested", f"--json={rows_file}"]
    code = main(["profile", *options])
    rows = json.loads(rows_file.read_text())
    assert [row for row in rows if row["disposition"] != "passed"] == []
    assert (code, len({row["dtype"] for row in rows})) == (0, 5)
    assert all(row["microseconds"] > 0 and row["roofline_share"] is not None for row in rows)


@pytest.fixture
def mixture(torch):
    """x, the weights of 16 experts, and two choices for each of 40 tokens."""
    x, weight = (torch.randn(shape, device="cuda") for shape in ((40, 256), (16, 128, 256)))
    return x.bfloat16(), (weight / 16).bfloat16(), torch.rand(40, 16, device="cuda").topk(2)[1]


@pytest.mark.parametrize("grouped", [False, True])
def test_a_block_tunes_experts(torch, mixture, tmp_path, grouped):
    x, weight, indices = mixture
    exact = torch.einsum("tk,tsnk->tsn", x.double(), weight.double()[indices])
    function = lt.grouped_linear if grouped else lt.routed_linear
    if grouped:
        indices = torch.tensor([0] * 3 + [15] * 6 + [40] * 7, device="cuda")
        exact = torch.cat(
            [x[:15].double() @ weight[3].double().T, x[15:].double() @ weight[9].double().T]
        )
    with lt.autotune(tmp_path / "tuning.json", seconds=0.5):
        result = function(x, weight, indices)
    torch.testing.assert_close(result.double(), exact, rtol=1e-2, atol=1e-2)
    [entry] = results.read(tmp_path / "tuning.json")
    assert (entry.m, lt.plan_for(function, x, weight, indices).algo) == (40, entry.algo)


def test_the_tune_command_stores_what_a_routed_call_looks_up(mixture, tmp_path):
    path, sizes = tmp_path / "tuning.json", ["--m=40", "--n=128", "--k=256", "--experts=16"]
    assert main(["tune", f"--out={path}", *sizes, "--top-k=2", "--seconds=0.3"]) == 0
    [entry] = results.read(path)
    assert lt.load_tuning(path) == 1
    plan = lt.plan_for(lt.routed_linear, *mixture)
    assert (results.key_of(plan.problem), plan.algo) == (entry.key, entry.algo)


@pytest.mark.parametrize(
    "line",
    [
        "--m=1 --top-k=2 --epilogue=swiglu --weight-dtype=uint4 --scales=block --zero-points=uint8",
        "--m=70 --top-k=4 --combine --dtype=fp8 --scales=block",
        "--m=300 --bias",
    ],
)
def test_profile_verifies_and_times_experts(tmp_path, monkeypatch, line):
    monkeypatch.setattr(profiler, "_rates", lambda case, device: (1e15, 1e12))  # spares 2 products
    sizes, rows_file = ["--n=256", "--k=512", "--experts=16"], tmp_path / "rows.json"
    code = main(["profile", *sizes, *line.split(), f"--json={rows_file}"])
    [row] = json.loads(rows_file.read_text())
    assert (code, row["disposition"], row["detail"]) == (0, "passed", "")
    assert row["microseconds"] > 0


@pytest.mark.parametrize(("channels", "order"), [(64, "channels_last"), (3, "channels_first")])
def test_a_block_tunes_a_convolution(torch, tmp_path, monkeypatch, channels, order):
    memory = torch.channels_last if order == "channels_last" else torch.contiguous_format
    x, weight = torch.randn(2, channels, 14, 14), torch.randn(64, channels, 3, 3) / 16
    x, weight = (t.bfloat16().cuda().contiguous(memory_format=memory) for t in (x, weight))
    exact = torch.nn.functional.conv2d(x.cpu().double(), weight.cpu().double(), padding=1)
    path = tmp_path / "tuning.json"
    with lt.autotune(path, seconds=0.5):
        result = lt.conv(x, weight, padding=1)
    torch.testing.assert_close(result.cpu().double(), exact, rtol=1e-2, atol=1e-2)
    [entry] = results.read(path)
    assert (entry.m, entry.problem) == (
        2 * 14 * 14,
        f"Mx64x{9 * channels} image=14x14 result=14x14 filter=3x3 stride=1x1 dilation=1x1 "
        f"padding=1x1 a=bfloat16/{order} b=bfloat16/{order} out=bfloat16/{order}",
    )
    monkeypatch.setattr(state, "_known", {})
    assert lt.load_tuning(path) == 1
    assert lt.plan_for(lt.conv, x, weight, padding=1).algo == entry.algo


@pytest.mark.parametrize(
    "line",
    [
        "--in-channels=64 --memory-format=channels_last --bias --epilogue=relu",
        "--in-channels=6 --groups=2 --stride=2",
    ],
)
def test_profile_verifies_and_times_a_convolution(tmp_path, monkeypatch, line):
    monkeypatch.setattr(profiler, "_rates", lambda case, device: (1e15, 1e12))
    sizes = "--images=2 --image-size=14x14 --out-channels=64 --kernel-size=3 --padding=1"
    code = main(["profile", *sizes.split(), *line.split(), f"--json={tmp_path}/rows.json"])
    [row] = json.loads((tmp_path / "rows.json").read_text())
    assert (code, row["disposition"], row["detail"]) == (0, "passed", "")
    assert row["microseconds"] > 0


def test_the_tune_command_makes_a_file_that_calls_use(layer, tmp_path):
    path = tmp_path / "tuning.json"
    assert main(["tune", f"--out={path}", "--m=300", "--n=512", "--k=1024", "--seconds=0.3"]) == 0
    [entry] = results.read(path)
    assert lt.load_tuning(path) == 1
    plan = lt.plan(*layer, transpose_b=True)
    assert (results.key_of(plan.problem), plan.algo) == (entry.key, entry.algo)
