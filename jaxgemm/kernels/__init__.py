"""Private. Turns a problem and a config into launches, and estimates their time.

A kind of kernel is one subclass of `Config` (config.py), which has its shipped configs, families,
refusals, launch and demand. registry.py lists the kinds:

    Config
      TinyConfig (tiny/)
      TiledConfig
        WarpsConfig: SimtConfig (simt.py), and MmaConfig below
        TensorConfig
          Sm90Config (sm90/)
          MmaConfig (mma.py): Sm80Config (sm80.py) and DirectConfig (direct.py)

builder.py makes the `Plan` of plan.py: a config's GEMM, between the kernels of passes.py and
reductions.py that it needs. in_parts.py adds those of float32_parts.py and float16_launches.py.
arguments.py, scheduling.py, fusion.py and quantizing.py write what launches share. cost/ turns any
demand into time, and has `ModelledConfig`, which counts it for the four tiled kinds. docs/source.md
is the guide to the CUDA.
"""
