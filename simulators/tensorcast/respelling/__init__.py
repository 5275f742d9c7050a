"""Copies of measured rows, spelled so that TensorCast's reader finds the right one.

The reader takes some rows for queries of another size, and cannot interpolate between others. So a publication adds
copies of those rows in shapes that it can use. The ledger keeps the shapes that were measured, and opledger's own
commands never read a copy.

`plan.py` decides what a stack re-spells, and the other modules make the copies. `mapping/respelled.py` says how a
database declares them, and docs/mapping.md lists the cases that no spelling keeps apart.
"""
