"""How the command describes convolutions."""

import numpy as np
import pytest
from command_helpers import cases
from ml_dtypes import bfloat16, float8_e4m3fn
from support.conv import in_memory

import cublaslt_py as lt
from cublaslt_py._cli import main
from cublaslt_py._cli.cases import Case
from cublaslt_py._cli.problems import problem_of

CHANNELS = "--in-channels 8 --out-channels 16"
LAYER = f"--image-size 9x7 {CHANNELS} --kernel-size 3"


@pytest.mark.filterwarnings("ignore::cublaslt_py.NoGpuWarning")
@pytest.mark.parametrize("order", ["first", "last"])
@pytest.mark.parametrize("fp8", [False, True])
@pytest.mark.parametrize(
    ("line", "pixels", "taps", "options"),
    [
        ("9x7 --kernel-size 3 --padding same", (9, 7), (3, 3), {"padding": "same"}),
        ("9X7 --kernel-size 1 --stride 2", (9, 7), (1, 1), {"stride": 2}),
        ("40 --kernel-size 4 --dilation 3 --groups 4", (40,), (4,), {"dilation": 3, "groups": 4}),
        ("4x5x6 --kernel-size 1x3x2 --padding 0x1x2", (4, 5, 6), (1, 3, 2), {"padding": (0, 1, 2)}),
    ],
)
def test_it_is_the_problem_that_a_program_poses(line, pixels, taps, options, fp8, order):
    kind = f"--memory-format channels_{order} --bias" + " --weight-dtype fp8 --scales channel" * fp8
    [case] = cases(*f"--images 2 {CHANNELS} --image-size {line} {kind}".split())
    shapes = (2, 8, *pixels), (16, 8 // options.get("groups", 1), *taps)
    types = bfloat16, float8_e4m3fn if fp8 else bfloat16
    operands = (in_memory(x, order) for x in map(np.zeros, shapes, types))
    scales = {"scale_b": np.ones(16, "f")} if fp8 else {}
    planned = lt.plan_for(lt.conv, *operands, np.zeros(16, bfloat16), **options, **scales)
    assert str(problem_of(case, 0)) == str(planned.problem)


def test_a_sweep_names_each_geometry():
    line = f"{LAYER} --images 2:3 --stride 1,2x1 --memory-format NHWC"
    assert [str(case) for case in cases(*line.split())] == [
        f"conv {images}x8x9x7 to 16 bfloat16 kernel_size=3{stride} channels_last"
        for images in (2, 3)
        for stride in ("", " stride=2x1")
    ]


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        (f"{CHANNELS} --image-size 9", "Give --kernel-size."),
        ("--m 1 --n 8 --k 8 --stride 2", "--stride describes a convolution, which takes no --m."),
        (f"{LAYER} --batch 4", "takes no --batch. Use --images."),
        (f"{LAYER} --layout kn", "Use --memory-format."),
        (f"{LAYER} --experts 4", "takes no --experts"),
        ("--model config.json --groups 2", "lists no convolutions, so leave out --groups"),
        (f"{LAYER} --stride 0", "--stride: '0' is not one to three whole numbers from 1"),
        (f"{LAYER} --image-size 2x2x2x2", "'2x2x2x2' is not one to three"),
        (f"{LAYER} --dilation 2x", "'2x' is not one to three"),
        (f"{LAYER} --padding full", "nor same or valid"),
        (f"{LAYER} --memory-format hwio", "not one of channels_first, channels_last"),
        (f"{CHANNELS} --image-size 9 --kernel-size 3x3", "3x3 and --image-size 9 differ"),
        (f"{LAYER} --stride 1x1x2", "stride is (1, 1, 2)"),
        (
            f"{LAYER} --dilation 4",
            "x has shape (1, 8, 9, 7) and weight (16, 8, 3, 3), so the filter",
        ),
        (f"{LAYER} --groups 16", "16 groups must divide both the 8 channels"),
        (f"{LAYER} --padding same --stride 2", "needs a stride of 1"),
        (f"{LAYER} --groups 2 --epilogue swiglu", "needs groups=1"),
        (f"{LAYER} --dtype fp8 --scales block", "a convolution's are tensor or channel"),
        (f"{LAYER} --weight-dtype int4", "rows of 3 int4 values"),
        (f"{LAYER} --images 2000000000", "M is 70000000000"),
    ],
)
def test_a_mistake_gets_one_line(refusal, line, cause):
    assert cause in refusal(*f"tune --out unused --dry-run {line}".split())


def test_a_list_mixes_products_and_convolutions_and_the_profilers_csv_is_one(file, tmp_path):
    listed = file(
        "name,m,n,k,Image size,in_channels,out_channels,kernel-size,stride,padding\n"
        "stem,,,,224 \N{MULTIPLICATION SIGN} 224,3,64,7.0,2,3x0\n"
        "head,1,1000,512,,,,,,\n"
    )
    assert [str(case) for case in cases("--problems", listed)] == [
        "stem conv 1x3x224x224 to 64 bfloat16 kernel_size=7 stride=2 padding=3x0 channels_first",
        "head 1x1000x512 bfloat16",
    ]
    assert main(["profile", "--dry-run", f"--problems={listed}", f"--csv={tmp_path}/out.csv"]) == 0
    assert cases("--problems", tmp_path / "out.csv") == cases("--problems", listed)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("image_size,in_channels,kernel_size\n9,8,3\n", "line 2: out_channels is missing"),
        ("image_size,strides\n9,2\n", "Did you mean stride?"),
        ("k,image_size\n3,9\n", "line 2: --image-size describes a convolution"),
    ],
)
def test_a_bad_list_names_the_cause(refusal, file, text, cause):
    assert cause in refusal("profile", "--dry-run", "--problems", file(text))


def test_a_list_of_products_keeps_columns_that_only_a_convolution_has(file, capsys):
    listed = file("m,n,k,stride,group,kernel\n1,2,3,4096,7,2\n")
    assert cases("--problems", listed) == [Case(m=1, n=2, k=3)]
    assert "'stride' is not an option of a product" in capsys.readouterr().err
    listed = file("m,n,k,image_size\n1,2,3,224\n")
    assert cases("--problems", listed) == [Case(m=1, n=2, k=3)]
    listed = file("dtype,stride\nbf16,64\n")
    assert cases("--problems", listed, "--m=1", "--n=2", "--k=3") == [Case(m=1, n=2, k=3)]
