"""Whether the options let XLA do what no kernel covers."""

import jax

from jaxgemm.settings import Options


def check_fallback(options: Options, reason: str) -> None:
    """Raises if the options forbid leaving a matmul to XLA. For a lowering that is on CUDA."""
    if options.fallback == "error" or options.batch_invariant:
        setting = "batch_invariant=True" if options.batch_invariant else 'fallback="error"'
        raise NotImplementedError(
            f"jaxgemm would leave this matmul to XLA, because {reason}. "
            f"Change the call, or lift {setting} around it."
        )


def check_early_fallback(options: Options, reason: str) -> None:
    """The same for a matmul that goes to XLA as it is traced, before its platform is known."""
    if options.target or jax.default_backend() == "gpu":
        check_fallback(options, reason)


def check_unfused(options: Options, reason: str) -> None:
    """Raises if the options forbid leaving an epilogue to XLA."""
    if options.fallback == "error":
        raise NotImplementedError(
            f"jaxgemm would leave this matmul's epilogue to XLA, because {reason}. "
            'Change the epilogue, or lift fallback="error" around it.'
        )
