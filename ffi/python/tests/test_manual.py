"""The manual's Python and shell examples run, in the order of their page."""

import os
import re
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[3]
pytestmark = pytest.mark.skipif(not (ROOT / "docs").exists(), reason="the manual is not here")


def examples(page, language, uses_model=False):
    """Those that download a model run apart from the rest."""
    blocks = re.findall(f"^```{language}\n(.*?)^```", (ROOT / page).read_text(), re.M | re.S)
    return "\n".join(each for each in blocks if ("sentence_transformers" in each) == uses_model)


def assert_prints(code, folder):
    for module in re.findall(r"^from (\w+)", code, re.M):
        if not find_spec(module):
            pytest.skip(f"{module} is not installed")
    printed = subprocess.check_output([sys.executable, "-c", code], cwd=folder, text=True)
    assert printed == "".join(re.findall(r"# prints (.*\n)", code))


PAGES = [*ROOT.glob("README.md"), *sorted(ROOT.glob("docs/*.md"))]


@pytest.mark.parametrize(
    "page", [each for each in PAGES if examples(each, "python")], ids=lambda page: page.name
)
def test_python_examples(page, tmp_path, request):
    code = examples(page, "python")
    if "torch" in code:
        request.getfixturevalue("gpu")
        pytest.importorskip("torch")
    assert_prints(code, tmp_path)


def test_the_run_with_a_real_model(tmp_path):
    assert_prints(examples("docs/python.md", "python", uses_model=True), tmp_path)
    assert list(tmp_path.glob("*.db"))


@pytest.mark.parametrize("page", ["docs/command.md", "docs/formats.md"])
def test_shell_examples(page, tmp_path):
    path = f"{Path(sys.executable).parent}:{os.environ['PATH']}"
    script = examples(page, "sh")
    subprocess.run(["sh", "-ec", script], cwd=tmp_path, env=os.environ | {"PATH": path}, check=True)
    assert list(tmp_path.glob("*.npy"))


def test_the_man_page_has_every_command_and_option(command):
    page = (ROOT / "docs/cgrt.1").read_text().replace("\\-", "-")
    names = re.findall(
        r"^  cgrt ([a-z]+(?: [a-z]+)?)|(--[a-z-]+)", command("-h", text=True).stdout, re.M
    )
    assert len(names) > 30
    assert [name for pair in names for name in pair if name not in page] == []
