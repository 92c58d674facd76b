import pytest

pytest.register_assert_rewrite("checkpoint_support")
