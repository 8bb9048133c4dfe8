"""The op table, and the tests generated from it.

To add an op, add one `Op` row to its family's file in `table/`; `row.py` describes the fields.
The row is then checked for every dtype, layout, size and device, eagerly and under `jit`, with
its first and second derivatives and its bad inputs. A GPU in software runs every test of every
row, but on a sample of the cases: see `sampling.py`.
"""
