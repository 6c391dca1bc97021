"""Modules and distributions that exist only in memory, found and imported like real ones."""

import importlib.machinery
import importlib.metadata
import sys


class _Distribution(importlib.metadata.Distribution):
    def __init__(self, name, version):
        self._metadata = f"Name: {name}\nVersion: {version}\n"

    def read_text(self, filename):
        return self._metadata if filename == "METADATA" else None

    def locate_file(self, path):
        return path


class _Finder:
    def __init__(self):
        self.modules = {}
        self.versions = {}

    def find_spec(self, name, path=None, target=None):
        if name in self.modules:
            return importlib.machinery.ModuleSpec(name, self, is_package=True)
        return None

    def create_module(self, spec):
        return None

    def exec_module(self, module):
        vars(module).update(self.modules[module.__name__])

    def find_distributions(self, context):
        wanted = (context.name or "").replace("_", "-")
        return [_Distribution(*item) for item in self.versions.items() if item[0] == wanted]


_FINDER = _Finder()


def provide(name, /, **attributes):
    """Make `import name` give a module with these attributes."""
    _FINDER.modules[name] = attributes
    if _FINDER not in sys.meta_path:
        sys.meta_path.insert(0, _FINDER)


def provide_version(distribution, version):
    _FINDER.versions[distribution] = version


def needs_a_chip(name):
    """A function that must exist for an import to succeed, and that no test should reach."""

    def unavailable(*args, **kwargs):
        raise NotImplementedError(f"{name} is not mocked")

    return unavailable
