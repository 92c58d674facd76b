"""We read and write compressed-tensors without its package. transformers asks for it."""

import sys

import pytest
from checkpoint_support import assert_logits, float_checkpoint, logits_of, ltt, plain_load


@pytest.fixture
def no_package(monkeypatch):
    from transformers.utils import is_compressed_tensors_available

    for name in {"compressed_tensors", *sys.modules}:
        if name.partition(".")[0] == "compressed_tensors":
            monkeypatch.setitem(sys.modules, name, None)
    is_compressed_tensors_available.cache_clear()
    yield
    is_compressed_tensors_available.cache_clear()


def test_only_transformers_needs_the_package(tmp_path, no_package):
    model = ltt.convert(plain_load(float_checkpoint("llama").write(tmp_path / "float")), "fp8")
    model.save_pretrained(tmp_path / "saved")
    assert_logits(ltt.from_pretrained(tmp_path / "saved"), logits_of(model))
    with pytest.raises(ImportError, match="pip install compressed-tensors"):
        plain_load(tmp_path / "saved")
