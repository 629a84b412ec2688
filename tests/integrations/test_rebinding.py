"""`Patch.rebinds_imports`."""

import sys
from contextlib import ExitStack
from types import ModuleType

from shadowflow._recording.patching import Patch


def test_imported_names_are_rebound_until_the_patch_is_undone(monkeypatch):
    def import_function(module_name, function):
        module = ModuleType(module_name)
        module.function = function
        monkeypatch.setitem(sys.modules, module_name, module)
        return module

    original, replacement = object(), object()
    owner = import_function("patch_owner", original)
    early_importer = import_function("early_importer", original)
    patch = Patch("patch_owner", "function", lambda _: replacement, rebinds_imports=True)
    with ExitStack() as undo_stack:
        patch.apply(owner, undo_stack)
        late_importer = import_function("late_importer", owner.function)
        assert early_importer.function is late_importer.function is replacement
    assert owner.function is early_importer.function is late_importer.function is original
