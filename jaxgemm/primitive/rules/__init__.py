"""The primitive's rules for eager calls, `vmap`, derivatives and dead-code elimination."""
