import os
import signal
from pathlib import Path

import pytest

import limpet


@pytest.fixture(scope="session")
def shared_data() -> Path:
    """The folder of third-party files that cannot be part of this repository."""
    folder = os.environ.get("LIMPET_TEST_DATA")
    if not folder:
        pytest.skip("needs third-party data: set LIMPET_TEST_DATA to its folder")
    if not Path(folder).is_dir():
        pytest.skip(f"needs third-party data: LIMPET_TEST_DATA={folder} is not a folder")
    return Path(folder).resolve()


@pytest.fixture(scope="session", autouse=True)
def own_data_cache(tmp_path_factory):
    """Keep parsed data sets out of the user's cache."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("LIMPET_CACHE", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture(scope="module")
def starter():
    return limpet.load("starter")


@pytest.fixture(scope="session", autouse=True)
def ctrl_c_is_heard():
    """A shell's background job ignores it, and would pass that on to the processes of the tests."""
    signal.signal(signal.SIGINT, signal.default_int_handler)
