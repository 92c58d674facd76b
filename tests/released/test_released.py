"""What was written against, or stored with, release ea7b2c6. make.py wrote data/ with it."""

import json
import re
from pathlib import Path

import pytest
import released_interface
import stored_winners
from support.processes import run_on_the_standin, run_python

import cublaslt_py as lt

HERE = Path(__file__).parent
DATA = HERE / "data"
RELEASED = json.loads((DATA / "interface.json").read_text())


@pytest.fixture
def ltt(torch):
    return pytest.importorskip("cublaslt_py.torch")


def assert_callable_as_released(released, present):
    """Parameters may be added, with a default, and after those that go by position."""
    for name, parameters in released.items():
        positional = [x for x in parameters if x.startswith("POSITIONAL")]
        assert present[name][: len(positional)] == positional, name
        assert set(parameters) <= set(present[name]), name
        assert all("=" in x or "VAR_" in x for x in set(present[name]) - set(parameters)), name


def test_functions_take_what_they_took():
    assert_callable_as_released(RELEASED["signatures"], released_interface.signatures(lt))


def test_torch_functions_take_what_they_took(ltt):
    assert_callable_as_released(RELEASED["torch signatures"], released_interface.signatures(ltt))


def test_no_name_is_gone():
    present = released_interface.names()
    for owner, names in RELEASED["names"].items():
        assert set(names) <= set(present[owner]), owner


def test_no_flag_is_gone_or_changed():
    present = released_interface.flags()
    for flag, (*form, choices) in RELEASED["flags"].items():
        assert present[flag][:-1] == form, flag
        assert set(choices) <= set(present[flag][-1]), flag


def test_operators_take_what_exported_graphs_pass(torch, ltt):
    present = released_interface.schemas(torch)
    for name, schema in RELEASED["schemas"].items():
        old, new = map(torch._C.parse_schema, (schema, present[name]))
        assert new.is_backward_compatible_with(old), name
    whole_axis = 2**31
    _, scale = torch.ops.cublaslt_py.quantize(
        torch.ones(3, 200), torch.int8, [1, whole_axis], None, None
    )
    assert scale.shape == (3, 1)


def test_a_pickled_algo_opens_in_a_new_process():
    done = run_python(
        "-c", "import pickle; print(pickle.load(open('algo.pickle', 'rb')))", cwd=DATA
    )
    assert done.stdout == "Algo(provider='cublaslt', id=66, split_k=2)\n", done.stderr


@pytest.fixture
def outputs(torch):
    with torch.no_grad():
        yield torch.load(DATA / "outputs.pt")


@pytest.mark.parametrize("weights", [None, "int8", "fp8"])
def test_a_pickled_model_opens_in_a_new_process(torch, weights):
    script = f"""
import torch
model, seen = (torch.load(x, weights_only=False) for x in ("model-{weights}.pt", "outputs.pt"))
torch.testing.assert_close(model(seen["x"]), seen["{weights}"], rtol=2e-3, atol=1e-3)
print(model)
"""
    done = run_python("-c", script, cwd=DATA)
    assert done.returncode == 0, done.stderr
    kinds = re.findall(r"(\w+)\(in_features=.*epilogue=('swiglu'|None)", done.stdout)
    kind = "QuantizedLinear" if weights else "Linear"
    assert kinds == [(kind, "'swiglu'"), (kind, "None")]


@pytest.mark.parametrize("weights", ["int8", "fp8"])
def test_a_quantized_state_dict_loads(torch, ltt, outputs, weights):
    layers = ltt.Linear(32, 32, epilogue="swiglu"), torch.nn.Linear(16, 8, bias=False)
    model = ltt.convert(torch.nn.Sequential(*layers).half(), weights)
    model.load_state_dict(torch.load(DATA / f"state-{weights}.pt"))
    torch.testing.assert_close(model(outputs["x"]), outputs[weights], rtol=2e-3, atol=1e-3)


def test_what_save_pretrained_wrote_loads(torch, ltt, outputs):
    transformers = pytest.importorskip("transformers")
    from safetensors.torch import load_file

    config = transformers.AutoConfig.from_pretrained(DATA / "llama")
    model = ltt.convert(transformers.LlamaForCausalLM(config).half(), "fp8")
    model.load_state_dict(load_file(DATA / "llama" / "model.safetensors"))
    logits = model(outputs["tokens"]).logits
    torch.testing.assert_close(logits, outputs["llama"], rtol=5e-3, atol=1e-3)


def test_stored_winners_are_used_on_the_standin(tmp_path):
    done = run_on_the_standin(HERE / "stored_winners.py", tmp_path / "tuning.json")
    assert done.returncode == 0, done.stderr


@pytest.mark.gpu
def test_stored_winners_are_used_on_the_gpu(tmp_path):
    info = lt.info()
    card = info["devices"][0]
    if (card["compute_capability"], info["cublas_version"]) != ("9.0", "13.1.0"):
        pytest.skip("the winners are those of cuBLAS 13.1.0 on Hopper")
    path = stored_winners.written_for(card["name"], 130100, tmp_path / "tuning.json")
    script = (
        "import stored_winners as s, sys; print(s.lt.load_tuning(sys.argv[1])); s.assert_used()"
    )
    done = run_python("-c", script, path, cwd=HERE)
    assert (done.returncode, done.stdout) == (0, f"{len(stored_winners.CALLS)}\n"), done.stderr
