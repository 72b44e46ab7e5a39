from pathlib import Path

import pytest

SHARED = Path(__file__).resolve().parents[2] / "shared"


@pytest.fixture(scope="session")
def shared():
    """The third-party models, caches and images, which may not be kept in the repository."""
    if not (SHARED / "cases" / "cases.json").is_file():
        pytest.skip("the test material in ../shared is absent")
    return SHARED
