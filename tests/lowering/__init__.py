"""What the operations become on CUDA. No kernel runs."""
