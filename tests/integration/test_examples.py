"""Runs each example as its docstring says, and checks what it prints.

The model comes from the folder in the environment variable MINILM, or else by name.
"""

import concurrent.futures
import contextlib
import http.client
import importlib.util
import json
import os
import re
import runpy
import socket
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from support.models import save_tiny_llama

import cublaslt_py as lt
from cublaslt_py._runtime import has_gpu

EXAMPLES = Path(__file__).parents[2] / "examples"
MODEL = os.environ.get("MINILM", "sentence-transformers/all-MiniLM-L6-v2")
THREADS = 4

# An example picks its own device, so each runs once: as a GPU test where there is a GPU.
pytestmark = [pytest.mark.filterwarnings("ignore::cublaslt_py.NoGpuWarning")]
if has_gpu():
    pytestmark.append(pytest.mark.gpu)


@pytest.fixture
def run(capsys, monkeypatch):
    def run(name, *arguments):
        monkeypatch.setattr(sys, "argv", [name, *arguments])
        runpy.run_path(str(EXAMPLES / name), run_name="__main__")
        return capsys.readouterr().out

    return run


def figures(output):
    return {name: float(value) for name, value in re.findall(r"(\w+): \D+ (\d\.\d+)", output)}


def torch_device():
    return "cuda" if pytest.importorskip("torch").cuda.is_available() else "cpu"


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def test_quickstart_says_where_it_ran(run):
    output = run("quickstart.py")
    assert output.startswith("Ran on the GPU: " if has_gpu() else "No GPU here")
    assert "float16 (64, 128)" in output


def test_each_framework_gets_its_own_array_back(run):
    lines = dict(line.split(": ") for line in run("frameworks.py").splitlines())
    assert list(lines) == ["numpy", "cupy", "jax"]
    for package, line in lines.items():
        found = importlib.util.find_spec(package)
        assert re.fullmatch(
            rf"{package}\S+ \[0.0, 0.0, 8.0, 16.0\]" if found else "not installed", line
        )


def test_the_jax_block_is_as_close_as_its_weights_allow(run, jax):
    errors = figures(run("jax_block.py"))
    assert 0 < errors["bfloat16"] < 0.01 < errors["fp8"] < 0.04 < errors["int4"] < 0.15


def test_quantized_layers_are_close(run):
    device = torch_device()
    output = run("quantized_layers.py")
    errors = figures(output)
    assert 0 < errors["int8"] < 0.015 < errors["fp8"] < 0.05
    assert f"on {device}" in output


def test_minilm_keeps_its_embeddings(run):
    device = torch_device()
    pytest.importorskip("transformers")
    output = run("sentence_embeddings.py", "--model", MODEL)
    print(output)
    cosine = figures(output)
    assert cosine["converted"] > 0.9999
    assert cosine["converted"] > cosine["int8"] > 0.999
    assert cosine["int8"] > cosine["fp8"] > 0.99
    assert f"on {device}" in output


def test_a_vision_transformer_keeps_its_embeddings(run, tmp_path):
    device = torch_device()
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 64, "intermediate_size": 128, "image_size": 32, "patch_size": 8}
    config = transformers.ViTConfig(num_hidden_layers=1, num_attention_heads=2, **sizes)
    transformers.ViTModel(config).save_pretrained(tmp_path)
    output = run("image_embeddings.py", "--model", str(tmp_path), "--size", "32", "--batch", "2")
    assert figures(output)["converted"] > 0.9999
    assert f"on {device}" in output


@pytest.mark.parametrize(
    ("weights", "flags", "share", "template"),
    [
        ("int8", [], 0.6, None),
        ("int4", ["--no-compile"], 0.35, "w1 {{ messages[0].content }} w3"),
        ("fp8", ["--no-compile", "--activations", "fp8"], 0.6, None),
    ],
    ids=["int8", "int4 in a chat", "fp8 with activations"],
)
def test_generate_writes_as_much_in_less_memory(run, tmp_path, weights, flags, share, template):
    save_tiny_llama(tmp_path)
    if template:
        (tmp_path / "chat_template.jinja").write_text(template)
    request = "--model", str(tmp_path), "--prompt", "w5 w6 w7", "--tokens", "6"
    output = run("generate.py", *request, "--weights", weights, *flags)
    line = rf"(\w+): 6 tokens on {torch_device()}, \S+ a second, (\S+) MiB of weights.*"
    memory = dict(re.findall(rf"{line}\nw\d+(?: w\d+){{5}}\n", output))
    assert list(memory) == ["original", weights], output
    assert 0 < float(memory[weights]) < share * float(memory["original"])


def test_moe_layer_matches_a_plain_loop(run):
    device = torch_device()
    output = run("moe_layer.py")
    assert 0 < figures(output)["layer"] < 0.01
    assert f"on {device}" in output


@pytest.mark.parametrize("example", ["tensor_parallel.py", "expert_parallel.py"])
def test_two_ranks_match_one(example):
    device = torch_device()
    launcher = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node", "2"]
    address = ["--master-addr", "127.0.0.1", "--master-port", str(free_port())]
    done = subprocess.run(
        [*launcher, *address, EXAMPLES / example],
        env={**os.environ, "GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo"},
        capture_output=True,
        text=True,
        timeout=300,
    )
    assert done.returncode == 0, done.stderr
    difference = re.search(rf"2 ranks on {device} over \w+: (\S+) from one rank", done.stdout)
    assert float(difference[1]) < 2e-3


class Server:
    def __init__(self, port, tuning):
        self.port, self.tuning = port, tuning

    def request(self, method, path, body=None, headers=None):
        connection = http.client.HTTPConnection("127.0.0.1", self.port, timeout=120)
        with contextlib.closing(connection):
            connection.request(method, path, body, headers or {})
            response = connection.getresponse()
            return response.status, response.read().decode()

    def embed(self, texts):
        status, body = self.request("POST", "/embed", json.dumps({"texts": texts}))
        assert status == 200, body
        return np.array(json.loads(body)["embeddings"])


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    for package in ("torch", "transformers", "flask", "waitress"):
        pytest.importorskip(package)
    port, tuning = free_port(), tmp_path_factory.mktemp("server") / "tuning.json"
    command = [sys.executable, EXAMPLES / "embedding_server.py", "--model", MODEL]
    command += ["--port", str(port), "--threads", str(THREADS)]
    command += ["--tuning", tuning, "--tuning-seconds", "0.05"]
    environment = {**os.environ, "OMP_NUM_THREADS": "1"}  # the workers already fill a small CPU
    with subprocess.Popen(command, env=environment, stdout=subprocess.PIPE, text=True) as process:
        try:
            assert f"Serving on http://127.0.0.1:{port} " in process.stdout.readline()
            yield Server(port, tuning)
        finally:
            process.terminate()


def test_server_understands_sentences(server):
    ferry, boat, cake = server.embed(
        ["The ferry leaves at dawn.", "A boat departs early in the morning.", "Bake the cake. ☕"]
    )
    assert ferry.shape == (384,)
    assert ferry @ ferry == pytest.approx(1, abs=1e-5)
    assert ferry @ boat > 0.5 > 0.3 > ferry @ cake


def test_concurrent_requests_each_get_their_own_answer(server):
    requests = [[f"{n} ships " + "sail far " * n] * (1 + n % 3) for n in range(8)]
    alone = [server.embed(texts) for texts in requests]
    rounds = 20 if has_gpu() else 1
    with concurrent.futures.ThreadPoolExecutor(2 * THREADS) as clients:
        together = list(clients.map(server.embed, requests * rounds))
    for result, expected in zip(together, alone * rounds, strict=True):
        np.testing.assert_allclose(result, expected, atol=1e-3)

    stats = json.loads(server.request("GET", "/stats")[1])
    assert stats["device"] == torch_device()
    if stats["device"] == "cuda":
        assert stats["plan_hits"] > len(together)
        assert stats["entries"] <= THREADS + 1  # a thread that runs only our kernels takes none


@pytest.mark.gpu
def test_server_saves_its_tuning(server):
    assert lt.load_tuning(server.tuning) > 0


@pytest.mark.parametrize(
    ("body", "status", "message"),
    [
        ("", 400, "must be JSON"),
        ("{texts", 400, "must be JSON"),
        ('["a"]', 400, "must be JSON"),
        ('{"texts": "a"}', 400, "must be JSON"),
        ('{"texts": []}', 400, "must be JSON"),
        ('{"texts": ["a", 1]}', 400, "must be JSON"),
        (r'{"texts": ["\ud800"]}', 400, "not valid Unicode"),
        (json.dumps({"texts": ["a"] * 65}), 413, "65 texts; the limit is 64"),
        (json.dumps({"texts": ["a", "a " * 600]}), 413, "602 tokens; the limit is 512"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_server_refuses_bad_requests_and_carries_on(server, body, status, message):
    answer = server.request("POST", "/embed", body)
    assert answer[0] == status
    assert message in json.loads(answer[1])["error"]
    assert server.embed([""]).shape == (1, 384)


def test_server_refuses_a_large_body_before_it_is_sent(server):
    assert server.request("POST", "/embed", headers={"Content-Length": str(2**30)})[0] == 413
