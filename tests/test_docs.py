"""Runs the manual: every Python block, and every `limpet` line of a shell block, page by page."""

import os
import re
import shlex
import shutil
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest

from limpet.checkpoints.published import PUBLISHED, Release
from limpet.cli import main

ROOT = Path(__file__).resolve().parents[1]
FIXTURES = ROOT / "tests/data/checkpoints"
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
NEEDS = re.compile(r"<!-- needs: (.*) -->")
LINK = re.compile(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)")
EXAMPLE = re.compile(r"^(```python|(\$ )?limpet )", re.MULTILINE)
BLOCK = re.compile(r"^```(python|console|sh|bash)\n(.*?)^```", re.MULTILINE | re.DOTALL)


def needs_of(page):
    needs = NEEDS.match(page.read_text(encoding="utf-8"))
    return needs[1].split() if needs else []


def headings_of(page):
    titles = re.findall(r"^#+ (.*)", BLOCK.sub("", page.read_text(encoding="utf-8")), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles}


@pytest.mark.parametrize("page", [*PAGES, ROOT / "benchmarks/README.md"], ids=lambda p: p.name)
def test_links_lead_somewhere(page):
    for path, heading in LINK.findall(page.read_text(encoding="utf-8")):
        target = page.parent / path if path else page
        assert target.exists(), path
        assert not heading or heading in headings_of(target), f"{path}#{heading}"


@pytest.mark.parametrize(
    "page",
    [
        pytest.param(page, id=page.name, marks=[pytest.mark.programs] if needs_of(page) else [])
        for page in PAGES
        if EXAMPLE.search(page.read_text(encoding="utf-8"))
    ],
)
def test_examples_run(page, tmp_path):
    for module in needs_of(page):
        if not find_spec(module):
            pytest.skip(f"its examples need {module}")
    shutil.copyfile(FIXTURES / "mad-1.5-layout.ckpt", tmp_path / "model.ckpt")
    shutil.copyfile(FIXTURES / "structures.xyz", tmp_path / "structures.xyz")
    # The small model stands in for every published one.
    cache = tmp_path / "cache"
    cache.mkdir()
    for name, entry in PUBLISHED.items():
        for version in entry.versions:
            (cache / Release(name, version).filename).hardlink_to(tmp_path / "model.ckpt")
    # A process of its own, because the hub's client reads these once, when it is imported.
    offline = {"LIMPET_MODELS": str(cache), "HF_HUB_CACHE": str(cache), "HF_HUB_OFFLINE": "1"}
    run = subprocess.run(
        [sys.executable, __file__, page],
        cwd=tmp_path,
        env=os.environ | offline,
        capture_output=True,
        text=True,
    )
    assert run.returncode == 0, run.stdout + run.stderr


def run_page(page):
    text = page.read_text(encoding="utf-8")
    namespace = {"__name__": "__main__"}
    for block in BLOCK.finditer(text):
        language, code = block.groups()
        if language == "python":
            padding = "\n" * text.count("\n", 0, block.start(2))  # for the traceback's line numbers
            exec(compile(padding + code, page, "exec"), namespace)
            continue
        for line in code.replace("\\\n", " ").splitlines():
            if line.removeprefix("$ ").startswith("limpet "):
                try:
                    main(shlex.split(line.removeprefix("$ "), comments=True)[1:])
                except SystemExit as stop:
                    assert not stop.code, line


if __name__ == "__main__":
    run_page(Path(sys.argv[1]))
