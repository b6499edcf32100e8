"""What users run: `python -m jaxgemm`, the benchmarks and the examples."""
