"""The package's installation, public types and import graph."""

import ast
import os
import re
import shutil
import subprocess
import sys
from graphlib import TopologicalSorter
from importlib.util import resolve_name

import pytest
from support import ROOT, parse_json_lines, run_python

import shadowflow
from shadowflow import effects, encryption, testing, wsgi

# A module may import from its layer and from those after it.
LAYERS = [
    {"", "__main__"},
    {"cli", "testing", "wsgi", "effects"},
    {"_flow", "_configure", "_sampler"},
    {"_experiment"},
    {"integrations"},
    {"_recording"},
    {"_logs"},
    {"encryption", "_result"},
    {"_runtime"},
    {"_values"},
    {"_application", "_comparison", "_context", "_errors", "_settings", "_terminal", "_validation"},
]
TYPED_PROGRAM = """
from shadowflow import ShadowFlow

def total(cents: int, *, vat: bool) -> int:
    return cents

flow = ShadowFlow("f", 100)
reveal_type(flow.compare(total, total, 1, vat=True))
reveal_type(flow.shadow(total)(total))
flow.compare(total, total, "1", vat=True)
"""


def run_command(*command, **options):
    return subprocess.run(list(map(str, command)), capture_output=True, text=True, **options)


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_package_installs_with_its_data_files(tmp_path, source):
    repository, site = tmp_path / "repository", tmp_path / "site"
    shutil.copytree(ROOT / "shadowflow", repository / "shadowflow")
    for name in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, repository)
    pip = sys.executable, "-m", "pip"
    if source == "wheel":
        run_command(*pip, "wheel", "--no-deps", "-w", tmp_path, repository, check=True)
        [target] = tmp_path.glob("*.whl")
    else:
        identity = "-c", "user.name=test", "-c", "user.email=test@example.com"
        for step in (["init"], ["add", "."], [*identity, "commit", "-m", "test"]):
            run_command("git", *step, cwd=repository, check=True)
        target = f"git+{repository.as_uri()}"
    run_command(*pip, "install", "--no-deps", "--target", site, target, check=True)
    assert (site / "shadowflow" / "cli" / "report.html").exists()
    assert (site / "shadowflow" / "py.typed").exists()

    env = {"PYTHONPATH": str(site)}
    source = "import shadowflow as s; print(s.__file__); s.ShadowFlow('f', 100).compare(int, str)"
    process = run_python(source, env=env, cwd=tmp_path)
    assert process.stdout.startswith(str(site))
    assert parse_json_lines(process.stderr)[0]["outcome"] == "mismatch"
    assert (
        run_command(site / "bin" / "shadowflow", "--help", env={**os.environ, **env}).returncode
        == 0
    )


def test_public_functions_keep_their_types(tmp_path):
    process = run_command(sys.executable, "-m", "mypy", "-c", TYPED_PROGRAM, cwd=tmp_path)
    output = process.stdout.replace("builtins.", "")
    assert 'Revealed type is "int"' in output
    assert 'Revealed type is "def (cents: int, *, vat: bool) -> int"' in output
    assert re.findall(r"(\d+): error", output) == ["10"]


def test_import_starts_no_thread_and_loads_no_framework():
    run_python("""
        import sys, threading
        from shadowflow import *
        import shadowflow.testing
        ShadowFlow("f", 100)
        assert threading.active_count() == 1
        frameworks = {"flask", "werkzeug", "django", "sqlalchemy", "sentry_sdk", "opentelemetry"}
        assert not (frameworks | {"pydantic", "prometheus_client"}) & sys.modules.keys()
    """)


def test_public_names_are_documented():
    page = (ROOT / "docs" / "api.md").read_text()
    for module in shadowflow, effects, encryption, testing, wsgi:
        assert [name for name in module.__all__ if f"`{name}" not in page] == []


def find_imported_names(node, package):
    """Yield the absolute names that `node` imports at run time, including lazily."""
    children = ast.iter_child_nodes(node)
    match node:
        case ast.Import():
            yield from (alias.name for alias in node.names)
        case ast.ImportFrom():
            module = resolve_name("." * node.level + (node.module or ""), package)
            yield from (f"{module}.{alias.name}" for alias in node.names)
        case ast.If(test=ast.Name("TYPE_CHECKING") | ast.Attribute(attr="TYPE_CHECKING")):
            children = node.orelse
    for child in children:
        yield from find_imported_names(child, package)


@pytest.fixture(scope="module")
def import_graph():
    """Map each module of the package to the others that it imports."""
    paths = {
        ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__"): path
        for path in (ROOT / "shadowflow").rglob("*.py")
    }
    graph = {}
    for module, path in paths.items():
        package = ".".join(path.relative_to(ROOT).parent.parts)
        names = find_imported_names(ast.parse(path.read_text()), package)
        modules = {name if name in paths else name.rpartition(".")[0] for name in names}
        graph[module] = (modules & paths.keys()) - {module}
    return graph


def get_layer_index(module):
    name = module.partition(".")[2].partition(".")[0]
    indexes = [index for index, layer in enumerate(LAYERS) if name in layer]
    assert indexes, f"add {name} to LAYERS"
    return indexes[0]


def test_imports_have_no_cycle(import_graph):
    TopologicalSorter(import_graph).prepare()  # raises `CycleError`, which lists the modules


def test_imports_follow_the_layer_order(import_graph):
    violations = [
        f"{module} imports {dependency}"
        for module, dependencies in import_graph.items()
        for dependency in dependencies
        if get_layer_index(dependency) < get_layer_index(module)
    ]
    assert not violations, "\n".join(sorted(violations))
