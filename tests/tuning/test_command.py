"""The command's output. The GPU is made up."""

import csv
import json
import re
import shlex
from types import SimpleNamespace

import numpy as np
import pytest
from support.processes import run_python
from tuning_samples import DEFAULT, ENTRY, algo, entry

import cublaslt_py as lt
from cublaslt_py import _runtime
from cublaslt_py._cli import main, profile, profiler, tune
from cublaslt_py._cli.parser import parse
from cublaslt_py._cli.problems import problem_of
from cublaslt_py._model.card import Card
from cublaslt_py._tuning import results
from cublaslt_py._tuning.inputs import RandomInputs

FAST, SLOW, WRONG, BROKEN = (algo(tile=f"64x{rows}") for rows in (8, 16, 24, 32))
OTHER = lt.Algo("tile", tile="128x64", split_k=2)
SIZES = ["--n", "64", "--k", "128"]
IMAGE = ["--image-size", "10x8", "--in-channels", "32", "--out-channels", "64"]


class FakeBench:
    def __init__(self, plan, resources):
        self.inputs = RandomInputs(plan.problem)

    def result(self, algo, *indices):
        if algo == BROKEN:
            raise lt.CublasError("it did not launch", 13, "CUBLAS_STATUS_EXECUTION_FAILED")
        a, b = (self.inputs.whole(x).astype(float) for x in self.inputs.problem.arrays[:2])
        return (a @ b.T + (algo == WRONG))[None][np.ix_(*indices)]

    def race(self, algos, enough):
        return [{FAST: 5e-6, SLOW: 20e-6}.get(algo, 10e-6) for algo in algos]


@pytest.fixture
def fake_gpu(monkeypatch):
    def plan_of(case, device):
        if case.dtype == "float64":
            raise lt.NotSupportedError("this card has no float64")
        table = [DEFAULT, SLOW, WRONG, BROKEN, FAST]
        return SimpleNamespace(
            problem=problem_of(case, device), algo=DEFAULT, algorithms=table.copy
        )

    card = Card(ENTRY.card, (9, 0), 132, 50 << 20, ENTRY.cublas)
    monkeypatch.setattr(_runtime, "card", lambda device: card)
    monkeypatch.setattr(profiler, "Bench", FakeBench)
    monkeypatch.setattr(profiler, "_rates", lambda case, device: (1e12, 1e10))
    for module in (profiler, tune):
        monkeypatch.setattr(module, "plan_of", plan_of)
    for module in (profile, tune):
        monkeypatch.setattr(module, "check_device", lambda device: None)


@pytest.fixture
def profiled(tmp_path):
    def run(*arguments):
        code = main(["profile", *map(str, arguments), "--json", str(tmp_path / "rows.json")])
        return code, json.loads((tmp_path / "rows.json").read_text())

    return run


def test_info_runs_as_a_module_and_says_what_is_there_or_missing():
    done = run_python("-m", "cublaslt_py", "info")
    assert (done.returncode, done.stderr) == (0, "")
    assert ("native: " if lt.info()["devices"] else "Missing: ") in done.stdout


@pytest.mark.parametrize("command", [[], ["info"], ["profile"], ["tune"]])
def test_the_examples_in_the_help_are_valid(capsys, command):
    with pytest.raises(SystemExit, match="0"):
        main([*command, "--help"])
    examples = re.findall(r"^  cublaslt-py (.*)", capsys.readouterr().out, re.MULTILINE)
    assert examples
    assert all(callable(parse(shlex.split(example)).run) for example in examples)


def test_a_dry_run_checks_each_problem(profiled):
    code, rows = profiled("--m", 4, "--n", "63,64", "--k", 8, "--epilogue", "swiglu", "--dry-run")
    assert (code, [row["disposition"] for row in rows]) == (0, ["invalid", "not verified"])
    assert "N must be even" in rows[0]["detail"]


def test_names_stay_text(tmp_path, capsys):
    (tmp_path / "in.csv").write_text("name,m,n,k\n=1+1,1,2,3\n[/red]\x1b[2J,1,2,3\n")
    main(["profile", "--dry-run", f"--problems={tmp_path}/in.csv", f"--csv={tmp_path}/out.csv"])
    assert "[/red] [2J" in capsys.readouterr().out
    assert next(csv.DictReader((tmp_path / "out.csv").read_text().splitlines()))["name"] == "'=1+1"


def test_each_row_gets_a_disposition_and_none_ends_the_sweep(fake_gpu, profiled, tmp_path):
    sweep = ["--m", 40, *SIZES, "--dtype", "uint8,fp64,bf16", "--algorithms", "all"]
    code, rows = profiled(*sweep, "--save-incorrect", tmp_path / "wrong")
    assert code == 1
    assert [(row["disposition"], row["gain"]) for row in rows] == [
        ("invalid", None),
        ("not supported", None),
        ("passed", 1),
        ("passed", 2),
        ("passed", 0.5),
        ("incorrect", None),
        ("failed", None),
    ]
    size = 2 * (40 * 128 + 64 * 128 + 40 * 64)
    figures = [rows[2][name] for name in ("microseconds", "tflops", "gb_per_s", "roofline_share")]
    assert figures == pytest.approx([10, 2 * 40 * 64 * 128 / 1e7, size / 1e4, size / 1e5], abs=1e-4)
    saved = np.load(tmp_path / "wrong" / "40x64x128-bfloat16.npz")
    np.testing.assert_allclose(saved["result"][0], saved["a"] @ saved["b"].T + 1, atol=1e-4)


def test_a_filter_chooses_algorithms_beside_the_default(fake_gpu, profiled):
    code, rows = profiled("--m", 4, *SIZES, "--filter", "tile=64x8,64x2*", "--no-verify")
    assert (code, {row["disposition"] for row in rows}) == (0, {"not verified"})
    assert [row["algo"] for row in rows] == [str(DEFAULT), str(FAST), str(WRONG)]
    assert "no algorithm matches" in profiled("--m", 4, *SIZES, "--filter", "id=x")[1][1]["detail"]


def test_any_provider_is_listed_and_filtered(fake_gpu, profiled, monkeypatch, capsys):
    def plan_of(case, device):
        listed = [DEFAULT, FAST, OTHER]
        return SimpleNamespace(
            problem=problem_of(case, device), algo=DEFAULT, algorithms=listed.copy
        )

    monkeypatch.setattr(profiler, "plan_of", plan_of)
    code, rows = profiled("--m", 4, *SIZES, "--filter", "provider=tile")
    assert (code, [row["algo"] for row in rows]) == (0, [str(DEFAULT), str(OTHER)])
    assert "tile tile=128x64 split_k=2" in capsys.readouterr().out


@pytest.mark.parametrize("zero_points", ["none", "number", "uint8", "bf16"])
def test_integer_weights_are_verified(fake_gpu, profiled, monkeypatch, tmp_path, zero_points):
    def result(bench, algo, *indices):
        problem, whole = bench.inputs.problem, bench.inputs.whole
        zero = problem.zero_b and (
            whole(problem.zero_b.array.values) if problem.zero_b.array else 1
        )
        a, codes, scale = (whole(x).astype(float) for x in (*problem.arrays[:2], problem.arrays[3]))
        groups = (
            codes.reshape(64, 2, 64) - np.asarray(0 if zero is None else zero, float)[..., None]
        )
        weight = (groups * scale[..., None]).reshape(64, 128)
        return (a @ weight.T * (-1 if algo == WRONG else 1))[None][np.ix_(*indices)]

    monkeypatch.setattr(FakeBench, "result", result)
    case = ["--m", 4, *SIZES, "--weight-dtype", "uint4", "--scales", "1x64"]
    options = ["--filter", "tile=64x24", "--save-incorrect", tmp_path]
    _, rows = profiled(*case, "--zero-points", zero_points, *options)
    assert [row["disposition"] for row in rows] == ["passed", "incorrect"]
    [saved] = tmp_path.glob("*.npz")
    assert ("zero_b" in np.load(saved)) == (zero_points in ("uint8", "bf16"))


@pytest.mark.parametrize(
    ("line", "rows", "read", "other_bytes"),
    [
        ("--m 1 --top-k 3", 3, 3, 2 * 128 + 3 * 2 * 64 + 3 * 4),
        ("--m 1 --top-k 3 --combine", 3, 3, 3 * 2 * 128 + 2 * 64 + 3 * 8),
        ("--m 500", 500, 8, 500 * 2 * (128 + 64) + 8 * 4),
    ],
)
def test_experts_count_their_routed_rows_and_the_weights_that_are_read(
    fake_gpu, profiled, monkeypatch, line, rows, read, other_bytes
):
    monkeypatch.setattr(FakeBench, "result", lambda bench, *_: bench.inputs.expected)
    kind = ["--experts", 8, "--bias", "--weight-dtype", "int8", "--scales", "channel"]
    _, [row] = profiled(*SIZES, *kind, *line.split())
    size = read * 64 * (128 + 2 + 4) + other_bytes
    figures = [row[name] for name in ("tflops", "gb_per_s", "roofline_share")]
    assert figures == pytest.approx([2 * rows * 64 * 128 / 1e7, size / 1e4, size / 1e5], abs=1e-4)


@pytest.mark.parametrize(
    ("line", "windows", "k", "pixels_read"),
    [
        ("--kernel-size 3 --padding 1", 80, 9 * 32, 80),
        ("--kernel-size 3 --stride 2 --groups 4", 4 * 3, 9 * 8, 9 * 7),
        ("--kernel-size 1 --stride 2", 5 * 4, 32, 5 * 4),
        ("--kernel-size 2x1 --stride 2x1 --dilation 2 --padding 1x0", 5 * 8, 2 * 32, 5 * 8),
    ],
)
def test_a_convolution_counts_its_windows_and_the_pixels_that_are_read(
    fake_gpu, profiled, monkeypatch, line, windows, k, pixels_read
):
    monkeypatch.setattr(FakeBench, "result", lambda bench, *_: bench.inputs.expected)
    code, [row] = profiled("--images", 3, *IMAGE, *line.split())
    size = 2 * (3 * pixels_read * 32 + 64 * k + 3 * windows * 64)
    figures = [2 * 3 * windows * 64 * k / 1e7, size / 1e4]
    assert [row["tflops"], row["gb_per_s"]] == pytest.approx(figures, abs=1e-4)
    assert (code, row["image_size"], row["memory_format"]) == (0, "10x8", "channels_first")


def test_convolutions_are_plotted_against_their_own_sizes(
    fake_gpu, profiled, monkeypatch, tmp_path
):
    pytest.importorskip("matplotlib")
    monkeypatch.setattr(FakeBench, "result", lambda bench, *_: bench.inputs.expected)
    profiled("--images", "1:3", *IMAGE, "--kernel-size", "1,3", "--plot", tmp_path / "plot.svg")
    drawn = (tmp_path / "plot.svg").read_text()
    assert re.findall(r"conv IMAGESx32x10x8 .* kernel_size=(\d)", drawn) == ["1", "3"]


def test_the_plot_has_a_line_for_each_series(fake_gpu, profiled, tmp_path):
    pytest.importorskip("matplotlib")
    profiled("--m", "1,2,4", *SIZES, "--dtype", "fp16,bf16", "--plot", tmp_path / "plot.svg")
    drawn = (tmp_path / "plot.svg").read_text()
    assert re.findall(r"Mx64x128 (\w+)", drawn) == ["float16", "bfloat16"]


def test_tune_keeps_finished_work_on_ctrl_c_and_skips_it_next_time(fake_gpu, monkeypatch, tmp_path):
    started = []

    def fake_tune(plan, seconds):
        started.append(plan.problem.m)
        if started == [1, 2, 3]:
            raise KeyboardInterrupt
        return entry(problem=plan.problem.key("M"), m=plan.problem.m)

    monkeypatch.setattr(tune, "tune", fake_tune)
    command = ["tune", "--out", str(tmp_path / "tuning.json"), "--m", "1:4", *SIZES]
    assert main(command) == 130
    assert [saved.m for saved in results.read(tmp_path / "tuning.json")] == [1, 2]
    assert main(command) == 0
    assert started == [1, 2, 3, 3, 4]
