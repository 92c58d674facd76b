"""How the command reads sweeps, problem lists and model configs."""

import json

import numpy as np
import pytest
from ml_dtypes import bfloat16, float8_e4m3fn, float8_e8m0fnu

import cublaslt_py as lt
from cublaslt_py._cli import main
from cublaslt_py._cli.cases import Case
from cublaslt_py._cli.parser import parse
from cublaslt_py._cli.selection import problem_of, select_cases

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
}
LLAMA = {
    "model_type": "llama",
    "hidden_size": 4096,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "intermediate_size": 14336,
    "hidden_act": "silu",
    "vocab_size": 128256,
    "torch_dtype": "float16",
}


def cases(*arguments):
    return select_cases(parse(["profile", *map(str, arguments)]))


@pytest.fixture
def refusal(capsys):
    def run(*arguments):
        assert main(list(map(str, arguments))) == 2
        [line] = capsys.readouterr().err.splitlines()
        return line

    return run


@pytest.fixture
def file(tmp_path):
    def write(content):
        text = json.dumps(content) if isinstance(content, dict) else content
        (tmp_path / "input").write_bytes(text if isinstance(text, bytes) else text.encode())
        return tmp_path / "input"

    return write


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


def test_an_output_never_overwrites_the_list(refusal, file):
    path = file(CLEAN)
    assert "are both" in refusal("profile", "--dry-run", "--problems", path, "--csv", path)
    assert path.read_text() == CLEAN


def test_a_model_is_split_over_its_gpus(file):
    layers = cases("--model", file(LLAMA), "--tp", 2, "--m", 64, "--epilogue", "swiglu")
    assert {case.name: (case.n, case.k, case.epilogue) for case in layers} == {
        "q": (2048, 4096, None),
        "k/v": (512, 4096, None),
        "qkv": (3072, 4096, None),
        "o": (4096, 2048, None),
        "up": (7168, 4096, None),
        "gate_up": (14336, 4096, "swiglu"),
        "down": (4096, 7168, None),
        "lm_head": (64128, 4096, None),
    }
    assert {(case.m, case.dtype, case.bias) for case in layers} == {(64, "float16", False)}


@pytest.mark.parametrize(
    "family",
    [
        "llama",
        "mistral",
        "qwen2",
        "qwen3",
        "gemma2",
        "gemma3_text",
        "phi3",
        "opt",
        "gpt_neox",
        "falcon",
    ],
)
def test_a_models_layers_are_those_that_transformers_builds(tmp_path, torch, family):
    transformers = pytest.importorskip("transformers")
    config = transformers.AutoConfig.for_model(family, num_hidden_layers=1)
    config.save_pretrained(tmp_path)
    with torch.device("meta"):
        modules = transformers.AutoModelForCausalLM.from_config(config).modules()
    built = {
        (*x.weight.shape, x.bias is not None) for x in modules if isinstance(x, torch.nn.Linear)
    }
    assert built
    assert built <= {(case.n, case.k, case.bias) for case in cases("--model", tmp_path, "--m", 1)}


@pytest.mark.parametrize(
    ("config", "cause"),
    [
        (LLAMA | {"num_attention_heads": 30, "num_key_value_heads": 6}, "--tp 4 cannot split 30"),
        (LLAMA | {"hidden_size": "large"}, "hidden_size: 'large' is not a size"),
        (LLAMA | {"num_local_experts": 8}, "mixture of experts"),
        (LLAMA | {"quantization_config": {"quant_method": "fp8"}}, "quantized"),
        ({"do_sample": True}, "hidden_size or n_embd"),
        ("[]", "not a JSON object"),
        ("{", "not JSON"),
    ],
)
def test_a_config_that_cannot_be_used_says_why(refusal, file, config, cause):
    assert cause in refusal(
        "tune", "--out", "unused", "--dry-run", "--model", file(config), "--tp", 4
    )
