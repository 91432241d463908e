import os
import shutil
import subprocess
import sys
from pathlib import Path

import cgrt
import numpy as np
import pytest

# Without this, one of scikit-learn's estimator checks is skipped.
os.environ.setdefault("SCIPY_ARRAY_API", "1")
# LlamaIndex then uses the tokenizer that it comes with, and downloads none.
os.environ.pop("TIKTOKEN_CACHE_DIR", None)


def without_gpu(reason):
    if os.environ.get("CGRT_REQUIRE_GPU") == "1":
        pytest.fail(f"CGRT_REQUIRE_GPU is set, but {reason}")
    pytest.skip(reason)


@pytest.fixture
def gpu():
    try:
        cgrt.info("cuda")
    except cgrt.Error as error:
        without_gpu(str(error))
    return "cuda"


@pytest.fixture(params=["cpu", "cuda"])
def device(request):
    return "cpu" if request.param == "cpu" else request.getfixturevalue("gpu")


@pytest.fixture
def rng():
    return np.random.default_rng(17)


@pytest.fixture
def data():
    if not os.environ.get("CGRT_TEST_DATA"):
        pytest.skip("CGRT_TEST_DATA is not set")
    return Path(os.environ["CGRT_TEST_DATA"]).resolve()


@pytest.fixture
def command(tmp_path):
    """Runs the cgrt command that was installed with the package, in a scratch folder."""
    program = shutil.which("cgrt", path=Path(sys.executable).parent) or shutil.which("cgrt")

    def run(*words, **options):
        words = [program, *map(str, words)]
        return subprocess.run(words, capture_output=True, cwd=tmp_path, check=False, **options)

    return run
