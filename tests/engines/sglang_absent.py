"""Stands in for the GPU libraries that SGLang imports and, for our models on a CPU, never calls.

`run` copies it into SGLang's environment, where it is imported at each start of Python.
"""

import re
import sys
from importlib.machinery import ModuleSpec
from pathlib import Path
from types import ModuleType


class Anything(type):
    def __getattr__(cls, name):
        if name.startswith("__"):
            raise AttributeError(name)
        return Anything(name, (), {"__init__": lambda *_, **__: None})


class Absent(ModuleType):
    __version__ = "0.29.2"
    __getattr__ = Anything.__getattr__


class Finder:
    def find_spec(self, name, *_):
        absent = name.partition(".")[0] in ("torchvision", "sgl_kernel")
        return ModuleSpec(name, self, is_package=True) if absent else None

    def create_module(self, spec):
        return Absent(spec.name)

    def exec_module(self, module):
        pass


class Kernels:
    """Every Qwen's image processor imports this module, which looks up kernels as it loads."""

    def find_spec(self, name, folders, *_):
        if name == "sglang.srt.models.qwen3_5":
            source = Path(next(iter(folders)), "qwen3_5.py").read_text()
            for kernel in re.findall(r"torch\.ops\.sgl_kernel\.(\w+)", source):
                setattr(sys.modules["torch"].ops.sgl_kernel, kernel, None)


sys.meta_path.insert(0, Kernels())
sys.meta_path.append(Finder())
