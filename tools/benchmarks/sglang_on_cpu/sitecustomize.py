"""Empty stand-ins for packages that SGLang imports, and that a text model on CPU never calls."""

import importlib.abc
import importlib.machinery
import sys
import types
from unittest import mock

ABSENT = ("torchvision", "IPython", "sgl_kernel")


class Empty(types.ModuleType):
    def __getattr__(self, name):
        if name.startswith("__"):
            raise AttributeError(name)
        return mock.MagicMock()


class Finder(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    def find_spec(self, name, path, target=None):
        return importlib.machinery.ModuleSpec(name, self, is_package=True) if name.split(".")[0] in ABSENT else None

    def create_module(self, spec):
        return Empty(spec.name)

    def exec_module(self, module):
        pass


# Transformers remembers its answer, and must not take the stand-in for the real thing.
from transformers.utils import is_torchvision_available  # noqa: E402

is_torchvision_available()
sys.meta_path.append(Finder())
