"""Pickling that also takes a test's nested functions, so they can run in a rank's process."""

import builtins
import importlib
import io
import marshal
import pickle
import types


def _rebuild(code, module, defaults, closure):
    names = vars(importlib.import_module(module))
    if module.startswith("test_"):
        # The names that pytest's rewritten assert statements use.
        rewrite = importlib.import_module("_pytest.assertion.rewrite")
        names.update({"@py_builtins": builtins, "@pytest_ar": rewrite})
    cells = tuple(types.CellType(value) for value in closure)
    return types.FunctionType(marshal.loads(code), names, None, defaults, cells)


class _Pickler(pickle.Pickler):
    def reducer_override(self, value):
        if not isinstance(value, types.FunctionType) or "<" not in value.__qualname__:
            return NotImplemented
        closure = [cell.cell_contents for cell in value.__closure__ or ()]
        code = marshal.dumps(value.__code__)
        return _rebuild, (code, value.__module__, value.__defaults__, closure)


def dumps(value):
    file = io.BytesIO()
    _Pickler(file).dump(value)
    return file.getvalue()
