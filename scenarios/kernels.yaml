# The CUDA kernels against the emulator on three architectures, with their memory traffic and registers.
# For your own too: --set kernels=[mine.yaml]
study: kernels
seed: 0
architectures: [sm_80, sm_90, sm_120]
