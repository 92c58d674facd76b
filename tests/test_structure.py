"""The rules of docs/architecture.md on which part may know which."""

import ast
import importlib.util
import re
from pathlib import Path

import pytest

import cublaslt_py as lt
from cublaslt_py._providers import PROVIDERS

PACKAGE = Path(lt.__file__).parent
# From the bottom up. A part imports only from those before it.
PARTS = """
    _errors _native _status _model _runtime _faults _kernels _providers _operations _windows
    _slices _plan _neighbours _tensor _arguments _producers _host _tuning _jax _dispatch _preparing
    _info __init__ torch _cli __main__
""".split()  # noqa: SIM905
PROVIDER_NAMES = {provider.name for provider in PROVIDERS}


def imported(path, source):
    """What a file imports from the package, anywhere in it, as tuples of names below the top."""
    home = ".".join(("cublaslt_py", *Path(path).parent.parts))
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.ImportFrom):
            module = importlib.util.resolve_name("." * node.level + (node.module or ""), home)
            names = [f"{module}.{alias.name}" for alias in node.names]
        else:
            names = [alias.name for alias in node.names] if isinstance(node, ast.Import) else []
        for top, *below in (name.split(".") for name in names):
            if top == "cublaslt_py":
                yield tuple(below) if below and below[0] in PARTS else ("__init__",)


def misplaced_imports(path, source):
    parts = Path(path).with_suffix("").parts
    found = []
    for target in imported(path, source):
        upwards = PARTS.index(target[0]) > PARTS.index(parts[0])
        into_a_provider = target[0] == "_providers" and PROVIDER_NAMES & set(target[1:2])
        own = parts[:2] in (target[:2], ("_providers", "__init__"))
        if upwards or (into_a_provider and not own):
            found.append(".".join(target))
    return found


def sources(*patterns):
    paths = [path for pattern in patterns for path in PACKAGE.glob(pattern)]
    assert len(paths) > len(patterns)
    return {str(path.relative_to(PACKAGE)): path.read_text() for path in paths}


def test_imports_point_down_and_never_into_another_providers_folder():
    found = {path: misplaced_imports(path, text) for path, text in sources("**/*.py").items()}
    assert {path: names for path, names in found.items() if names} == {}


@pytest.mark.parametrize(
    ("path", "source"),
    [
        ("_model/steps.py", "from .._kernels.launch import Launch"),
        ("_kernels/__init__.py", "def late():\n    from .. import _plan"),
        ("_providers/decode/table.py", "import cublaslt_py._operations.matmul"),
        ("_providers/decode/table.py", "from ..cublaslt.layout import Gemm"),
        ("_operations/quantize.py", "import cublaslt_py as lt"),
        ("_tuning/search.py", "from .._providers import decode"),
        ("_plan.py", "from . import matmul"),
    ],
)
def test_a_misplaced_import_is_found(path, source):
    assert len(misplaced_imports(path, source)) == 1


def test_planning_and_tuning_name_no_provider():
    # The library's own name holds one of them, and every Algo has a field that is named as another.
    names = "|".join(r"provider\W+tile" if name == "tile" else name for name in PROVIDER_NAMES)
    mention = re.compile(rf"(?<![a-z])({names})(?![a-z]|[-_]py)", re.IGNORECASE)
    found = {path: mention.findall(x) for path, x in sources("_plan.py", "_tuning/*.py").items()}
    assert {path: names for path, names in found.items() if names} == {}
