import shutil

import pytest

pytest.register_assert_rewrite("environments")


@pytest.fixture
def fresh(tmp_path):
    """Makes an environment with that release of Python, and deletes its gigabytes afterwards."""
    from environments import Environment

    yield lambda python: Environment(tmp_path, python)
    shutil.rmtree(tmp_path)
