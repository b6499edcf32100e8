"""The cost model. Each kind of kernel counts its `Demand`, and model.py turns that into time.

tiled.py lists the candidates of all kinds with a fixed tile, and counting.py counts for them from
a table of their properties (table.py). tiling.py counts tiles, and l2.py what L2 cannot keep.
"""
