"""Whole models, with and without `jaxgemm.accelerate`."""
