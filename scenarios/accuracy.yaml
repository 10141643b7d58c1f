# How far is the simulator from real vLLM runs?
study: accuracy
# With HWBED_DATA set, this replays the published runs; without it, it shows their stored errors.
# To score your own results of `vllm bench serve --save-result --save-detailed`:
# runs: [bench/]
# gpu: h100-sxm
# stack: vllm-0.19
# engine: {max_num_seqs: 256}
