"""How the primitive behaves under `vmap`, differentiation and dead-code elimination."""
