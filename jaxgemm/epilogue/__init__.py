"""Private. Translates a JAX function of the product into a CUDA functor.

`function` holds the traced epilogue, and `translation` makes a functor of it. `reducing` cuts it
at each `reduction`, and where `quantizing` finds an array to write in some `forms`. `elementwise`
walks the steps before those, with the `views` that line each array up with the product. That one
walk gives a scalar `expression` for the functor, and a `pointwise` function for one device's shard.
`source` has the expression improved by `optimize` and `packing`, and writes it as CUDA, once in a
process.
"""
