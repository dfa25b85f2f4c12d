import os
from pathlib import Path

import pytest


@pytest.fixture(scope="session")
def real_data():
    """The folder of real photos and labels, which is not part of the repository."""
    if "APTDET_TEST_DATA" not in os.environ:
        pytest.skip("APTDET_TEST_DATA is not set")
    return Path(os.environ["APTDET_TEST_DATA"]).resolve()
