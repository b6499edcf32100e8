"""Lowers the primitive that quantizes an array, on CUDA to one pass of ours.

`rule` is the entry. `source` finds what the pass reads, and `call` emits it for one device.
`sharding/quantizing_pass.py` divides the work among several.
"""
