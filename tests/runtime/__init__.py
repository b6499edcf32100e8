"""The compiler, the kernel cache and the FFI handler."""
