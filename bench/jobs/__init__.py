"""Finished jobs on published models, from raw input to the answer, beside the usual libraries.

Each module here that has a list `JOBS` is found by itself. It imports a library only inside the
function that sets its side up, so that a process's memory is that of one library.
"""

import importlib
import pkgutil

from jobs.job import Job


def all_jobs() -> list[Job]:
    names = [each.name for each in pkgutil.iter_modules(__path__) if each.name != "__main__"]
    modules = [importlib.import_module(f"{__name__}.{name}") for name in names]
    return [job for module in modules for job in getattr(module, "JOBS", ())]
