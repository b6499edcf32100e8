"""Private. Turns a problem and a config into kernel launches. docs/source.md is the guide.

Start at plan.py, which puts a config's GEMM between the passes that it needs. The configs are

    Config (config.py)
      TinyConfig (tiny.py, with boxes.py and box_product.py)
      OneTileConfig (one_tile.py)
        SimtConfig (simt.py)
        MmaConfig (mma.py), which is a TensorConfig too
          Sm80Config (sm80.py)
          DirectConfig (direct.py)
      TensorConfig (tensor.py)
        Sm90Config (sm90.py, with sm90_budget.py, consumers.py and tma.py)

arguments.py, scheduling.py, fusion.py and scales.py write the parts of a launch that these share.
passes.py and split.py launch the other kernels.
"""
