"""Without a GPU, the CUDA tests run on a stand-in that computes on the CPU by CUDA's rules."""

import os
import subprocess
import sys
from pathlib import Path


def test_the_cuda_tests_pass_on_the_mock_device():
    run = subprocess.run(
        [sys.executable, "-m", "pytest", "-q", Path(__file__).with_name("test_cuda.py")],
        env=os.environ | {"LIMPET_TEST_DEVICE": "mock"},
        capture_output=True,
        text=True,
    )
    assert run.returncode == 0 and " passed" in run.stdout, run.stdout + run.stderr
