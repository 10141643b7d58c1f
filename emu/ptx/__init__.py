"""An interpreter of PTX, which runs compiled CUDA kernels on the CPU and checks what they do."""
