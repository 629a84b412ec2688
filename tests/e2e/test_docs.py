"""The examples in the README, `docs/` and `examples/` run."""

import json
import os
import re
import sys
from pathlib import Path

import pytest
from support import ROOT, parse_json_lines, run_python

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
CODE_BLOCK = re.compile(r"^```(python|sh)\n(.*?)^```", re.M | re.S)

RUN_BLOCKS = """
    import json, subprocess, sys
    namespace = {"__name__": "page"}
    for language, code in json.loads(sys.argv[1]):
        if language == "sh":
            subprocess.run(["sh", "-ec", code], check=True)
        else:
            exec(code, namespace)
    for name in [name for name in namespace if name.startswith("test_")]:
        namespace[name]()
"""


@pytest.mark.parametrize(
    "page",
    [page for page in PAGES if CODE_BLOCK.search(page.read_text())],
    ids=lambda page: page.name,
)
def test_page_examples_run_in_order(page, tmp_path):
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    blocks = json.dumps(CODE_BLOCK.findall(page.read_text()))
    process = run_python(RUN_BLOCKS, blocks, cwd=tmp_path, env={"PATH": path})
    assert "Traceback" not in process.stderr


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_link_targets_exist(page):
    for file, anchor in re.findall(r'\]\((?!https:|")([^)#]*)#?([^)]*)\)', page.read_text()):
        target = page.parent / file if file else page
        assert target.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.M)
            assert anchor in [
                re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings
            ]


def run_example(script, *args):
    source = "import runpy, sys; sys.argv.pop(0); runpy.run_path(sys.argv[0], run_name='__main__')"
    file = ROOT / "examples" / script
    return run_python(source, file, *args, env={"PYTHONPATH": f"{file.parent}{os.pathsep}{ROOT}"})


def test_demo_prints_decrypted_line_then_report(tmp_path):
    output = run_example("flask_shop/demo.py", tmp_path).stdout
    fragments = (
        "charged: [5297]",
        "@.http[0].body.cents",
        "100 charges, 100 orders",
        "diff rate  15.00%",
        "diff rate  5.00% (1 of 20",
        "still 100 charges",
    )
    indexes = [output.index(fragment) for fragment in fragments]
    assert indexes == sorted(indexes)


def test_django_example_logs_its_mismatch():
    lines = parse_json_lines(run_example("django_shop/shop.py").stderr)
    assert sorted(line.get("paths", []) for line in lines) == [[], ["$.body.cents"]]
