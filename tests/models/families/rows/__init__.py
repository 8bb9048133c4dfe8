"""The table of families. Each module here has a list `ROWS`, and is found by itself."""

import importlib
import pkgutil


def all_rows():
    names = [f"{__name__}.{module.name}" for module in pkgutil.iter_modules(__path__)]
    return [row for name in names for row in importlib.import_module(name).ROWS]
