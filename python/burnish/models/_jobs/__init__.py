"""Finished jobs: from raw texts or images to the answer. They know no family, only `hook.py`."""
