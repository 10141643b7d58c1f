"""The CUDA kernels, and the code that compiles and launches them on a GPU or on the PTX interpreter."""
