"""Ways to run a runtime without the packages and functions that need a GPU."""

import sys
from importlib.machinery import ModuleSpec
from types import ModuleType


class _Unavailable(type):
    """A name from an absent package. Code can import it, subclass it and annotate with it; calling it raises."""

    def __getattr__(cls, name):
        if name.startswith("_"):
            raise AttributeError(name)
        return _Unavailable(f"{cls.__name__}.{name}", (), {})

    def __call__(cls, *args, **kwargs):
        raise NotImplementedError(f"{cls.__name__} is not installed. Give it a stand-in in tests/runtimes/loader.")


class _AbsentModule(ModuleType):
    def __getattr__(self, name):
        if name.startswith("__"):
            raise AttributeError(name)
        return _Unavailable(f"{self.__name__}.{name}", (), {})


class _Finder:
    def __init__(self, packages):
        self.packages = packages

    def find_spec(self, name, path=None, target=None):
        return ModuleSpec(name, self, is_package=True) if name.partition(".")[0] in self.packages else None

    def create_module(self, spec):
        return _AbsentModule(spec.name)

    def exec_module(self, module):
        pass


def allow_imports_of(*packages):
    sys.meta_path.append(_Finder(packages))


def replace_function(module, name, new):
    """Replace a function in its module, and wherever `from module import name` has already put it."""
    old, package = getattr(module, name), module.__name__.partition(".")[0]
    for key, other in list(sys.modules.items()):
        if key.partition(".")[0] == package and vars(other).get(name) is old:
            setattr(other, name, new)
