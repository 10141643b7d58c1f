study: kernels
seed: 0
architectures: [sm_80, sm_90, sm_120]
