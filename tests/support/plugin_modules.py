"""A working directory of plugin modules that a test writes, edits and imports."""

import importlib
import sys

import mimir_dlm_plugin as dlm
from mimir_dlm_plugin.testing import fake_world


class PluginDirectory:
    def __init__(self, path):
        self.path = path

    def write(self, filename, source):
        (self.path / filename).parent.mkdir(exist_ok=True)
        (self.path / filename).write_text(source)

    def unload_modules(self):
        """Forget the directory's modules, as a new process does."""
        for name, module in list(sys.modules.items()):
            if str(vars(module).get("__file__")).startswith(str(self.path)):
                del sys.modules[name]
        importlib.invalidate_caches()


def audit_fake_model(attacks, text_count=4, **options):
    world = fake_world(causal=True)
    inputs = {"members": world.members[:text_count], "nonmembers": world.nonmembers[:text_count]}
    defaults = {"ref_model": world.reference, "no_controls": True, "no_model_check": True, "quiet": True}
    return dlm.audit(world.target, **inputs | defaults | options, attacks=attacks)
