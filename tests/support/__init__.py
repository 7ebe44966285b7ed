import pytest

pytest.register_assert_rewrite("support.in_transformers")
