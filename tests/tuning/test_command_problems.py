"""How the command reads sweeps and problem lists."""

import time

import numpy as np
import pytest
from command_helpers import cases
from ml_dtypes import bfloat16, float8_e4m3fn, float8_e8m0fnu

import cublaslt_py as lt
from cublaslt_py._cli import main
from cublaslt_py._cli.cases import Case
from cublaslt_py._cli.problems import problem_of

CLEAN = "m,n,k,dtype,bias\n16,4096,1024,bf16,yes\n300,768,3072,fp16,no\n"
SAVED = {
    "clean": CLEAN,
    "byte-order mark and CRLF": "\ufeff" + CLEAN.replace("\n", "\r\n"),
    "CR alone": CLEAN.replace("\n", "\r"),
    "upper case": CLEAN.upper().replace("YES", "TRUE").replace("NO", "FALSE"),
    "blank rows": "\n,,,,\n" + CLEAN.replace("\n", "\n,,,,\n \n"),
    "semicolons": CLEAN.replace(",", ";"),
    "a separator line": "sep=;\n" + CLEAN.replace(",", ";"),
    "a row commented out": CLEAN + "#1,2,3\n# more, later\n",
    "a comment": "# my shapes, by size\n" + CLEAN.replace(",", ";"),
    "tabs": CLEAN.replace(",", "\t"),
    "spaces and quotes": CLEAN.replace(",", " , ").replace("bf16 ", '"bf16"'),
    "empty columns": CLEAN.replace("\n", ",,\n"),
    "remarks": CLEAN.replace("\n", ",remarks\n"),
    "decimals": CLEAN.replace("4096", "4096.0"),
    "no last newline": CLEAN.strip(),
    "pandas' index": ",m,n,k,dtype,bias\n0,16,4096,1024,bf16,1.0\n1,300,768,3072,fp16,0.0\n",
    "two indices": ",,m,n,k,dtype,bias\na,0,16,4096,1024,bf16,1\na,1,300,768,3072,fp16,0\n",
    "R's index": '"","m","n","k","dtype","bias"\n"1",16,4096,1024,"bf16",TRUE\n'
    '"2",300,768,3072,"fp16",FALSE\n',
    "row numbers": "#," + CLEAN.replace("\n", "\n7,", 2),
    "scientific": CLEAN.replace("300", "3.00E+02").replace("4096", f"{4096:.18e}"),
    "decimal commas": CLEAN.replace(",", ";").replace("300", "3,00E+02").replace("16;", "16,0;", 1),
    "many decimals": CLEAN.replace("4096", "4096.000").replace("300", "300.000000"),
    "calls": CLEAN.replace("\n", ",120\n").replace("bias,120", "bias,calls"),
    "repeats": CLEAN.replace("\n", ",120\n").replace("bias,120", "bias,repeats"),
    "a total": CLEAN + "Total,4864,4096,,\n",
    "a short total": CLEAN + "Grand total:,2\n",
    "a sum": CLEAN + "SUM,4864,4096,,\n",
    "a comment with a quote": CLEAN + '# 12,"wide\n',
    "a note of two lines": CLEAN.replace("\n", ',"one\n# two"\n'),
}


def test_a_sweep_is_every_combination():
    line = "--m 1,16,128:512:128 --n 4096 --k 4096 --dtype bf16,fp8 --epilogue gelu --bias"
    assert cases(*line.split()) == [
        Case(m=m, n=4096, k=4096, dtype=dtype, epilogue="gelu", bias=True)
        for m in (1, 16, 128, 256, 384, 512)
        for dtype in ("bfloat16", "float8_e4m3fn")
    ]


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("--m 4,096", "--m: '096' is not a size"),
        ("--m 0", "--m: '0' is not a size"),
        ("--m 2147483648", "2^31 - 1"),
        ("--m 8:4", "'8:4' is not a range"),
        ("--m 1:2000000000", "over 100,000"),
        ("--m 1:1000 --batch 1:1000", "over 100,000"),
        ("--m 1 --dtype bf17", "--dtype: the type is bf17"),
        ("--m 1 --epilogue tanh", "not one of none, relu"),
        ("--m 1 --scales 1x48", "not one of none, tensor, channel, block, 1x16"),
        ("--m 1 --zero-points yes", "not none, number, or a type"),
        ("--m 1 --filter size=3", "FIELD=LIST"),
        ("--m 1 --tp 2", "needs --model"),
        ("--m 1 --sizes 3", "unrecognized arguments"),
        ("--m 1 --csv /no/such/folder/out.csv", "No such file"),
        ("--m 1 --plot out.txt", "must end in .png"),
        ("--problems /no/such/file.csv", "/no/such/file.csv: No such file"),
        ("", "Give --m, --n and --k"),
    ],
)
def test_a_mistake_gets_one_line(refusal, line, cause):
    assert cause in refusal("profile", "--dry-run", "--n", 8, "--k", 8, *line.split())


@pytest.mark.filterwarnings("ignore::cublaslt_py.NoGpuWarning")
@pytest.mark.parametrize(
    ("line", "scale_dtype", "scale_shape", "zero"),
    [
        ("int4 --scales block", bfloat16, (256, 4), None),
        ("uint4 --scales 1x64 --zero-points uint8", bfloat16, (256, 8), np.uint8),
        ("uint4 --scales 1x256 --scale-dtype fp32 --zero-points number", np.float32, (256, 2), 8),
        ("uint8 --scales channel --zero-points fp16", np.float32, (256, 1), np.float16),
        ("int8 --scales 1x128", np.float32, (256, 4), None),
        ("fp8 --scales block", np.float32, (2, 4), None),
        ("fp4 --scales block", float8_e4m3fn, (256, 32), None),
        ("fp4 --scales 1x32", float8_e8m0fnu, (256, 16), None),
    ],
)
@pytest.mark.parametrize("layout", ["nk", "kn"])
def test_quantized_weights_are_the_problem_that_a_program_poses(
    line, scale_dtype, scale_shape, zero, layout
):
    [case] = cases(*f"--m 8 --n 256 --k 512 --layout {layout} --weight-dtype {line}".split())
    order = 1 if layout == "nk" else -1
    rows, columns = (256, 512)[::order]
    stored = np.zeros((rows, columns // 2 if "4" in line.split()[0] else columns), np.uint8)
    planned = lt.plan(
        np.zeros((8, 512), bfloat16),
        stored,
        b_dtype=case.weight_dtype,
        transpose_b=layout == "nk",
        scale_b=np.ones(scale_shape[::order], scale_dtype),
        zero_b=np.ones(scale_shape[::order], zero) if isinstance(zero, type) else zero,
    )
    assert str(problem_of(case, 0)) == str(planned.problem)


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("--k 8 --weight-dtype fp8 --zero-points uint8", "A zero point is for int8"),
        ("--k 7 --weight-dtype int4", "do not fill whole bytes"),
        ("--k 7 --weight-dtype fp4", "do not fill whole bytes"),
        ("--k 8 --weight-dtype int4 --scales block --scale-dtype int8", "scale_b is int8"),
    ],
)
def test_weights_that_cannot_be_stored_so_are_refused(refusal, line, cause):
    assert cause in refusal(*f"tune --out unused --dry-run --m 1 --n 8 {line}".split())


@pytest.mark.filterwarnings("ignore::cublaslt_py.NoGpuWarning")
@pytest.mark.parametrize("m", [1, 5])
@pytest.mark.parametrize("form", ["", "--top-k 2", "--top-k 2 --combine"])
@pytest.mark.parametrize("kind", ["--bias", "--layout kn", "--dtype fp8 --scales block"])
def test_experts_are_the_problem_that_a_program_poses(m, form, kind):
    [case] = cases(*f"--m {m} --n 256 --k 512 --experts 4 {form} {kind}".split())
    rows, dtype = (m, 2) if case.combine else (m,), float8_e4m3fn if case.scales else bfloat16
    x, weight = np.zeros((*rows, 512), dtype), np.zeros((4, 256, 512), dtype)
    options = {"bias": np.zeros((4, 256), bfloat16)} if case.bias else {}
    if case.layout == "kn":
        weight = np.zeros((4, 512, 256), dtype).swapaxes(1, 2)
    if case.scales:
        options |= {"scale_a": np.ones((*rows, 4), "f"), "scale_b": np.ones((4, 2, 4), "f")}
    if case.combine:
        options["combine"] = np.ones((m, 2), bfloat16)
    function, indices = (lt.routed_linear, (m, 2)) if form else (lt.grouped_linear, (4,))
    planned = lt.plan_for(function, x, weight, np.zeros(indices, np.int64), **options)
    assert str(problem_of(case, 0)) == str(planned.problem)


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("--experts 0", "--experts: '0' is not a size"),
        ("--experts 4 --top-k 1.5", "--top-k: '1.5' is not a size"),
        ("--experts 4097", "the limit is 4096 experts"),
        ("--experts 4 --top-k 5", "--top-k is 5, but there are only 4 experts"),
        ("--top-k 2", "needs --experts"),
        ("--experts 4 --combine", "needs --top-k"),
        ("--experts 4 --batch 2", "takes no --batch"),
        ("--experts 4 --top-k 2 --m 1000000000", "2^30"),
    ],
)
def test_experts_that_cannot_be_routed_so_are_refused(refusal, line, cause):
    assert cause in refusal(*f"tune --out unused --dry-run --m 1 --n 8 --k 8 {line}".split())


def test_a_list_mixes_dense_layers_and_experts(file, refusal):
    text = "m,n,k,Experts,Top-K,combine\n1,8,16,,,\n1,8,16,4,,\n1,8,16,4,2,yes\n"
    assert [str(case) for case in cases("--problems", file(text))] == [
        "1x8x16 bfloat16",
        "1x8x16 bfloat16 experts=4",
        "1x8x16 bfloat16 experts=4 top_k=2 combine",
    ]
    misspelt = file("m,n,k,num_experts\n1,8,16,4\n")
    assert "Did you mean experts?" in refusal("profile", "--dry-run", "--problems", misspelt)


def test_a_list_describes_quantized_weights(file):
    text = "m,n,k,Weight dtype,scales,scale-dtype,zero points\n1,8,64,UINT4,1X64,fp32,uint8\n"
    [case] = cases("--problems", file(text))
    assert str(case) == (
        "1x8x64 bfloat16 weight_dtype=uint4 scales=1x64 scale_dtype=float32 zero_points=uint8"
    )


@pytest.mark.parametrize("text", SAVED.values(), ids=SAVED)
def test_a_list_reads_the_same_however_it_was_saved(file, text):
    assert cases("--problems", file(text)) == [
        Case(m=16, n=4096, k=1024, bias=True),
        Case(m=300, n=768, k=3072, dtype="float16"),
    ]


def test_options_fill_in_what_a_list_leaves_out(file):
    listed = cases("--problems", file("Name,M,N,K\nq,,8,16\nk,3,4,16\n"), "--m", "1,2")
    assert [(case.name, case.m, case.n) for case in listed] == [
        ("q", 1, 8),
        ("q", 2, 8),
        ("k", 3, 4),
    ]


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ('m,n,k\n\n1,"4,096",8\n', "line 3: column n: '4,096' is not a size"),
        ("m;n;k\n1;4.000;8\n", "line 2: column n: '4.000' is not a size"),
        ("m,n,k\n1,4,096,8\n", "line 2: the row has 4 cells and the header 3"),
        ("m,n,k\n1,2\n", "line 2: the row has 2 cells and the header 3"),
        ("m,n,k\n1,2,\n", "line 2: k is missing"),
        ("m,n,k,dtpye\n", "line 1: 'dtpye' is not a column. Did you mean dtype?"),
        ("m,n,k,wdtype\n1,2,3,int8\n", "'wdtype' is not a column. Did you mean"),
        ("m,n,k,scaled by\n1,2,3,tensor\n", "Did you mean scales?"),
        ("m,n,k,scale\n1,2,3,per row\n", "Did you mean scales?"),
        ("m,,n,k\n1,2,3,4\n", "line 2: '2' is under no heading"),
        ("m,n,k\n1,4.10E+03,8\n", "line 2: column n: '4.10E+03' may have been rounded"),
        ("m,n,k\n1,4E+03,8\n", "may have been rounded"),
        ("m,n,k\n1,4.55E+01,8\n", "is not a size"),
        ("m,n,k\n1,1e999999999,8\n", "is not a size"),
        ("m,n,k\n1,2,3\n#N/A,2,3\n", "line 3: '#N/A' is a spreadsheet's error"),
        ("name;m;n;k\n#DIV/0!;1;2;3\n", "line 2: '#DIV/0!' is a spreadsheet's error"),
        ("m,n,k\n#NAME?,2,3\n", "line 2: '#NAME?' is a spreadsheet's error"),
        ("m,n,k,M\n", "line 1: there are two columns called m"),
        ("1,2,3\n", "line 1: the first row that is no # comment must name"),
        ('m,n,k\n1,2,"3\n', "line 2: unexpected end"),
        ("m,n,k\n", "has no problems"),
        ("m,n,k\n1,2,3\n".encode("utf-16"), "not UTF-8"),
        pytest.param("m,n,k\n" + "1,2,3\n" * 100_001, "over 100,000", id="too many"),
    ],
)
def test_a_bad_list_names_the_line_and_the_cause(refusal, file, text, cause):
    assert cause in refusal("profile", "--dry-run", "--problems", file(text))


def test_rs_round_numbers_are_exact(file):
    assert cases("--problems", file("m,n,k\n1e+05,8,8\n")) == [Case(m=100_000, n=8, k=8)]


def test_a_name_may_look_like_a_comment_or_a_sum(file):
    names = ["#1 up", "#2", '"#up"', "sum", "total_proj"]
    text = "name,m,n,k\n#1 is the first\n" + "".join(f"{name},1,2,3\n" for name in names)
    assert [case.name for case in cases("--problems", file(text))] == [x.strip('"') for x in names]


@pytest.mark.parametrize(
    ("text", "said"),
    [
        ("name,m,n,k\nup,1,2,3\n#down,4,5,6\n", "line 3 is skipped as a comment"),
        ("m,n,k,name\n1,2,3,up\n#4,5,6,down\n", "line 3 is skipped as a comment"),
        ("m,n,k,name\n1,2,3,up\n####,5,6,down\n", "line 3 is skipped as a comment"),
        ("name,m,n,k\nup,1,2,3\nTotal,1,2,3\n", "line 3 is a summary"),
        (",name,m,n,k\n0,Subtotal,1,2,3\n1,up,1,2,3\n", "line 2 is a summary"),
        (",name,m,n,k\n0,up,1,2,3\n", "Column 1 has no heading"),
        ("name,m,n,k,calls\nup,1,2,3,\n", "'calls' is not an option"),
    ],
)
def test_nothing_is_left_out_in_silence(file, capsys, text, said):
    assert cases("--problems", file(text)) == [Case(name="up", m=1, n=2, k=3)]
    assert said in capsys.readouterr().err


def test_a_wide_header_takes_no_time(refusal, file):
    start = time.process_time()
    named = "m,n,k," + ",".join(f"c{i}" for i in range(60_000)) + "\n1,2,3\n"
    assert "60,003 columns" in refusal("profile", "--dry-run", "--problems", file(named))
    assert len(cases("--problems", file("m,n,k" + "," * 60_000 + "\n1,2,3" * 20_000))) == 20_000
    assert time.process_time() - start < 10


@pytest.mark.parametrize("more", ["", "--experts 4 --top-k 1:2 --combine no,yes"])
def test_the_profilers_csv_is_a_list(tmp_path, more):
    line = ["--m", "1,2", "--n", "8", "--k", "16", "--bias", *more.split()]
    assert main(["profile", "--dry-run", "--csv", str(tmp_path / "out.csv"), *line]) == 0
    assert cases("--problems", tmp_path / "out.csv") == cases(*line)


def test_an_output_never_overwrites_the_list(refusal, file):
    path = file(CLEAN)
    assert "are both" in refusal("profile", "--dry-run", "--problems", path, "--csv", path)
    assert path.read_text() == CLEAN
