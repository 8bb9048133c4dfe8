"""The op table, and the tests generated from it.

To add an op, add one `Op` row to its family's file in `table/`; `row.py` describes the fields.
The row is then checked for every dtype, layout, size and device, eagerly and under `jit`, with
its first and second derivatives and its bad inputs. A GPU in software checks the values of every
row in every dtype and its gradient, and gets a sample of the rest: see `sampling.py`.
"""
