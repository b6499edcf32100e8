"""What the public operations mean, compared with plain JAX on the CPU."""
