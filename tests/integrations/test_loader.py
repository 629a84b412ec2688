"""Integrations are verified, installed on import and uninstalled, and they fail closed."""

import ast
from importlib.util import find_spec

import pytest
from support import ROOT, parse_json_lines, run_python

from shadowflow.integrations.loader import INTEGRATIONS, import_integration

AVAILABLE_NAMES = [
    name
    for name, (library, _) in INTEGRATIONS.items()
    if find_spec(library.partition(".")[0]) and find_spec(library)  # Django 5.2 has no `tasks`
]
# Imports the modules that an integration declares, and defines `integration`.
IMPORT_LIBRARY = """
import contextlib, importlib, sys, shadowflow
from shadowflow._recording.patching import resolve_owner
from shadowflow.integrations.loader import INTEGRATIONS, import_integration, loader
name = sys.argv[1]
if name.startswith("django"):
    import django.conf
    apps = "auth", "contenttypes", "sites"
    django.conf.settings.configure(INSTALLED_APPS=[f"django.contrib.{app}" for app in apps])
    django.setup()
importlib.import_module(INTEGRATIONS[name][0])
integration = import_integration(name)
for module_name in integration.get_module_names():
    with contextlib.suppress(ModuleNotFoundError):  # an optional package
        importlib.import_module(module_name)
"""


@pytest.mark.parametrize("name", AVAILABLE_NAMES)
def test_missing_name_drops_every_shadow(name):
    source = """
owner_name, attribute = next(
    pair for pair in integration.get_required_names() if pair[0].partition(":")[0] in sys.modules
)
owner = resolve_owner(owner_name)
for base in getattr(owner, "__mro__", [owner]):
    if attribute in vars(base):
        delattr(base, attribute)
    if attribute in (names := vars(base).get("__static_attributes__", ())):
        base.__static_attributes__ = tuple(set(names) - {attribute})

calls = []
flow = shadowflow.ShadowFlow("f", 100)
assert flow.compare(abs, lambda number: calls.append(number), -1) == 1
assert flow.wait() and flow.stats == shadowflow.Stats(sampled=1, dropped=1) and not calls
print(attribute)
"""
    process = run_python(IMPORT_LIBRARY + source, name)
    reasons = {line["event"]: line["reason"] for line in parse_json_lines(process.stderr)}
    assert reasons["shadowflow.dropped"] == "internal"
    assert f"the {name} integration cannot start" in reasons["shadowflow.integration_failed"]
    assert f"{process.stdout.strip()} does not exist" in reasons["shadowflow.integration_failed"]


@pytest.mark.parametrize("name", AVAILABLE_NAMES)
def test_import_patches_nothing_and_uninstall_restores_the_library(name):
    source = """
def get_attributes():
    owners = [patch.owner for patch in integration.patches]
    owners = [resolve_owner(owner) for owner in owners if owner.partition(":")[0] in sys.modules]
    # Flags are left out: SQLAlchemy's `_has_events` stays set once a listener has been added.
    namespaces = [getattr(owner, "__dict__", {}).items() for owner in owners]
    return [{key: value for key, value in items if type(value) is not bool} for items in namespaces]

def is_ours(value):
    is_function = type(value) is type(is_ours)
    return is_function and value.__code__.co_filename.startswith(shadowflow.__path__[0])

original = get_attributes()
assert not [key for attributes in original for key, value in attributes.items() if is_ours(value)]
integration.verify_versions()
for module_name in sys.modules.keys() & integration.get_module_names():
    integration.install(module_name)
is_patched = any(
    value is not old.get(key)
    for new, old in zip(get_attributes(), original)
    for key, value in new.items()
)
assert is_patched or not integration.patches
integration.uninstall()
assert get_attributes() == original
"""
    run_python(IMPORT_LIBRARY + source, name)


def test_every_private_attribute_of_a_library_is_declared():
    paths = [*(ROOT / "shadowflow").rglob("*.py")]
    trees = {path: ast.parse(path.read_text()) for path in paths}
    known = {
        attribute
        for name in AVAILABLE_NAMES
        for _, attribute in import_integration(name).get_required_names()
    }
    used = set()
    for path, tree in trees.items():
        for node in ast.walk(tree):
            match node:
                case ast.FunctionDef(name=name) | ast.Name(id=name, ctx=ast.Store()):
                    known.add(name)
                case ast.Attribute(value=ast.Name(id="self" | "cls"), attr=name):
                    known.add(name)
                case ast.Attribute(attr=name) if "integrations" in path.relative_to(ROOT).parts:
                    used.add((name, path.name))
    # Documented by Django, or created where `Integration` cannot verify them.
    known |= {"_meta", "_default_manager", "_dont_enforce_csrf_checks", "_proxy____cast"}
    own_prefixes = ("__", "_shadowflow", "_self_", "_replace", "_make", "_getframe")
    private = {
        pair for pair in used if pair[0].startswith("_") and not pair[0].startswith(own_prefixes)
    }
    assert {pair for pair in private if pair[0] not in known} == set()


def test_old_version_is_named_with_a_remedy():
    process = run_python("""
        import redis, shadowflow
        from shadowflow.integrations.loader import import_integration
        import_integration("redis").minimum_versions = {"redis": "999"}
        flow = shadowflow.ShadowFlow("f", 100)
        assert flow.compare(int, int) == 0 and flow.wait() and flow.stats.dropped == 1
    """)
    assert "is older than 999; install a supported version" in process.stderr


def test_library_that_bypasses_the_import_hook_is_still_installed():
    run_python("""
        import importlib.machinery, sys, shadowflow
        flow = shadowflow.ShadowFlow("f", 100)
        sys.meta_path.insert(0, importlib.machinery.PathFinder)
        import smtplib
        original = smtplib.SMTP.sendmail
        flow.compare(int, int)
        assert smtplib.SMTP.sendmail is not original
    """)


@pytest.mark.parametrize(
    "enable",
    [
        "shadowflow.configure(enabled=True)",
        "capture().__enter__()",
        "run_suite(flow, abs, abs, [1])",
    ],
)
def test_nothing_is_installed_while_disabled(enable):
    source = f"""
        import gc, smtplib, sys, threading, shadowflow
        from shadowflow.testing import capture, run_suite

        def get_state():
            methods = smtplib.SMTP.sendmail, threading.Thread.start
            return *methods, len(gc.callbacks), len(sys.meta_path)

        original = get_state()
        flow = shadowflow.ShadowFlow("f", 100)
        shadowflow.configure(integrations=[])
        assert flow.compare(int, int) == 0 and get_state() == original
        {enable}
        assert all(new != old for new, old in zip(get_state(), original))
    """
    run_python(source, env={"SHADOWFLOW_DISABLED": "1"})


def test_omitting_an_installed_integration_keeps_its_patches():
    run_python("""
        import sqlalchemy, shadowflow
        flow = shadowflow.ShadowFlow("f", 100)
        patched = sqlalchemy.Engine.raw_connection
        shadowflow.configure(integrations=[])
        assert sqlalchemy.Engine.raw_connection is patched and hasattr(patched, "__wrapped__")
    """)


def test_sampled_call_does_not_wait_for_an_import_on_another_thread(tmp_path):
    (tmp_path / "redis.py").write_text(
        "import __main__\n__main__.started.set()\n__main__.resume.wait()"
    )
    source = """
        import threading, shadowflow
        started, resume = threading.Event(), threading.Event()
        flow = shadowflow.ShadowFlow("f", 100)
        threading.Thread(target=__import__, args=["redis"], daemon=True).start()
        started.wait()
        assert flow.compare(int, int) == 0 and flow.wait() and flow.stats.match == 1
    """
    run_python(source, cwd=tmp_path)
