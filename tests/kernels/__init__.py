"""The kernel tests. Each runs on the emulator and on the GPU, through the `backend` fixture."""
