# Parameters of models that transformers 5.27.1 built on the meta device.

# The folders of real configs, where it knows the family
folders:
  MiniMaxAI--MiniMax-M2.5: 228689748992
  MiniMaxAI--MiniMax-M2.7: 228689748992
  Qwen--Qwen2-7B: 7615616512
  Qwen--Qwen2.5-72B: 72706203648
  Qwen--Qwen3-0.6B: 596049920
  Qwen--Qwen3-1.7B: 1720574976
  Qwen--Qwen3-14B: 14768307200
  Qwen--Qwen3-235B-A22B-FP8: 235093634560
  Qwen--Qwen3-235B-A22B: 235093634560
  Qwen--Qwen3-30B-A3B-FP8: 30532122624
  Qwen--Qwen3-30B-A3B: 30532122624
  Qwen--Qwen3-32B-FP8-Static-PerTensor: 32762123264
  Qwen--Qwen3-32B-FP8: 32762123264
  Qwen--Qwen3-32B: 32762123264
  Qwen--Qwen3-8B: 8190735360
  Qwen--Qwen3-Coder-480B-A35B-Instruct: 480154875392
  Qwen--Qwen3-Next-80B-A3B-Thinking: 79674391296
  Qwen--Qwen3-VL-235B-A22B-Instruct: 235670022896
  Qwen--Qwen3-VL-2B-Instruct: 2127532032
  Qwen--Qwen3-VL-30B-A3B-Instruct: 31070754032
  Qwen--Qwen3-VL-32B-Instruct: 33357390064
  Qwen--Qwen3-VL-32B-Thinking: 33357390064
  Qwen--Qwen3-VL-4B-Instruct: 4437815808
  Qwen--Qwen3-VL-8B-Instruct: 8767123696
  Qwen--Qwen3.5-122B-A10B: 122562817776
  Qwen--Qwen3.5-27B: 27356728560
  Qwen--Qwen3.5-35B-A3B: 35107181936
  Qwen--Qwen3.5-397B-A17B: 396802360816
  Qwen--Qwen3.6-35B-A3B: 35107181936
  XiaomiMiMo--MiMo-V2-Flash: 308778768832
  deepseek-ai--DeepSeek-R1: 671026404352
  deepseek-ai--DeepSeek-V3.2: 671877929216
  deepseek-ai--DeepSeek-V3: 671026404352
  deepseek-ai--DeepSeek-V4-Flash: 284332230231
  deepseek-ai--DeepSeek-V4-Pro: 1572997179491
  google--gemma-4-26B-A4B: 25805933872
  meta-llama--Llama-2-70b-hf: 68976648192
  meta-llama--Llama-2-7b-hf: 6738415616
  meta-llama--Llama-3.1-8B-Instruct: 8030261248
  meta-llama--Llama-3.3-70B-Instruct: 70553706496
  meta-llama--Llama-4-Maverick-17B-128E-Instruct: 401167027200
  meta-llama--Llama-4-Scout-17B-16E-Instruct: 108225039360
  meta-llama--Meta-Llama-3.1-405B: 405853388800
  meta-llama--Meta-Llama-3.1-70B: 70553706496
  meta-llama--Meta-Llama-3.1-8B: 8030261248
  mistralai--Mistral-7B-v0.1: 7241732096
  mistralai--Mixtral-8x22B-v0.1: 140620634112
  mistralai--Mixtral-8x7B-v0.1: 46702792704
  moonshotai--Kimi-K2.5: 1026879353328
  nvidia--DeepSeek-V3.1-NVFP4: 671026404352
  nvidia--DeepSeek-V3.2-NVFP4: 671877929216
  nvidia--DeepSeek-V4-Flash-NVFP4: 284332230231
  nvidia--DeepSeek-V4-Pro-NVFP4: 1572997179491
  nvidia--GLM-5-NVFP4: 743911199232
  nvidia--GLM-5.1-NVFP4: 743911199232
  nvidia--GLM-5.2-NVFP4: 743377000704
  nvidia--Gemma-4-26B-A4B-NVFP4: 25805933872
  nvidia--Gemma-4-31B-IT-NVFP4: 31273086512
  nvidia--Kimi-K2.5-NVFP4: 1026879353328
  nvidia--Kimi-K2.6-NVFP4: 1026879353328
  nvidia--Kimi-K2.7-Code-NVFP4: 1026879353328
  nvidia--Llama-3.1-70B-Instruct-FP8: 70553706496
  nvidia--MiniMax-M2.5-NVFP4: 228689748992
  nvidia--MiniMax-M2.7-NVFP4: 228689748992
  nvidia--MiniMax-M3-NVFP4: 427040132864
  nvidia--NVIDIA-Nemotron-3-Nano-30B-A3B-BF16: 31577937344
  nvidia--NVIDIA-Nemotron-3-Nano-30B-A3B-NVFP4: 31577937344
  nvidia--NVIDIA-Nemotron-3-Super-120B-A12B-FP8: 120668687360
  nvidia--NVIDIA-Nemotron-3-Super-120B-A12B-NVFP4: 120668687360
  nvidia--NVIDIA-Nemotron-3-Ultra-550B-A55B-BF16: 549308968960
  nvidia--NVIDIA-Nemotron-3-Ultra-550B-A55B-FP8: 549308968960
  nvidia--NVIDIA-Nemotron-3-Ultra-550B-A55B-NVFP4: 549308968960
  nvidia--NVIDIA-Nemotron-3.5-Lightning-30B-A3B-NVFP4: 31577937344
  nvidia--Nemotron-H-56B-Base-8K: 56324350464
  nvidia--Qwen3-235B-A22B-NVFP4: 235093634560
  nvidia--Qwen3-30B-A3B-NVFP4: 30532122624
  nvidia--Qwen3-32B-NVFP4: 32762123264
  nvidia--Qwen3.5-122B-A10B-NVFP4: 122562817776
  nvidia--Qwen3.5-397B-A17B-NVFP4: 396802360816
  nvidia--Qwen3.6-27B-NVFP4: 27356728560
  nvidia--Qwen3.6-35B-A3B-NVFP4: 35107181936
  openai--gpt-oss-120b: 116829156672
  openai--gpt-oss-20b: 20914757184
  stepfun-ai--Step-3.7-Flash-FP8: 197824847872
  stepfun-ai--Step-3.7-Flash: 197824847872
  zai-org--GLM-4.5-Air: 106852245504
  zai-org--GLM-4.7-FP8: 352796472320
  zai-org--GLM-5-FP8: 743911199232
  zai-org--GLM-5.1-FP8: 743911199232
  zai-org--GLM-5.1: 743911199232
  zai-org--GLM-5.2-FP8: 743377000704
  zai-org--GLM-5.2: 743377000704
  zai-org--GLM-5: 743911199232

# Its own default configs, with any keys that were changed
defaults:
  - [apertus, {}, 6979596352]
  - [arcee, {}, 4022766080]
  - [cohere, {}, 34980831232]
  - [cohere2, {}, 34980831232]
  - [deepseek_v32, {}, 671877929216]
  - [deepseek_v4, {}, 284325869015]
  - [ernie4_5, {}, 360748032]
  - [ernie4_5_moe, {}, 21825437888]
  - [exaone4, {}, 9429069824]
  - [exaone_moe, {}, 28550639616]
  - [falcon_h1, {}, 8514961408]
  - [gemma3, {}, 2723312896]
  - [gemma3n_text, {}, 6835235568]
  - [gemma4_text, {}, 5077177856]
  - [glm, {}, 9399951360]
  - [glm4, {}, 9400279040]
  - [glm4_moe_lite, {}, 29943390976]
  - [glm4v, {}, 10292777472]
  - [glm_moe_dsa, {}, 743911199232]
  - [gpt_neox, {}, 20554567680]
  - [granitemoe, {}, 37039116288]
  - [internlm3, {}, 8804241408]
  - [internvl, {}, 11765025792]
  - [jamba, {}, 51570323328]
  - [kimi_k25, {}, 670570869232]
  - [kimi_linear, {}, 49133074464]
  - [llama4, {}, 108225039360]
  - [llava, {}, 7062902784]
  - [llava_onevision, {}, 12469102112]
  - [mimo_v2_flash, {}, 308778768832]
  - [minimax_m2, {}, 228689748992]
  - [minimax_m3_vl, {}, 448052008448]
  - [ministral3, {}, 8489553920]
  - [mistral3, {}, 23340272640]
  - [mistral4, {}, 118972826624]
  - [nemotron_h, {}, 1968355712]
  - [olmo3, {}, 6888624128]
  - [phi, {}, 1418270720]
  - [phimoe, {}, 41872793600]
  - [qwen2_5_vl, {}, 75789228800]
  - [qwen2_vl, {}, 73381962752]
  - [qwen3_5, {}, 9407453936]
  - [qwen3_next, {}, 79674391296]
  - [seed_oss, {}, 28921040896]
  - [solar_open, {}, 102651793408]
  - [starcoder2, {}, 3030371328]
  - [step3p7, {}, 197824847872]
  - [bamba, {attn_layer_indices: [9, 18, 27]}, 9808584064]
  - [cohere, {use_qk_norm: true}, 34981486592]
  - [dots1, {n_routed_experts: 8, num_experts_per_tok: 2, n_shared_experts: 2}, 18738048960]
  - [gemma4, {vision_config: {}, audio_config: {}}, 5554675488]
  - [gemma4_text, {num_kv_shared_layers: 12, use_double_wide_mlp: true}, 5775525888]
  - [glm4v_moe, {text_config: {head_dim: 128}}, 107743695360]
  - [glm_moe_dsa, {index_topk_freq: 4}, 743377000704]
  - [granitemoehybrid, {layer_types: [mamba, attention], num_hidden_layers: 2}, 2622102400]
  - [granitemoehybrid, {layer_types: [mamba, attention], num_local_experts: 0, num_hidden_layers: 2}, 457776000]
  - [granitemoeshared, {shared_intermediate_size: 1024}, 37441769472]
  - [hunyuan_v1_dense, {head_dim: 128}, 8859684864]
  - [hunyuan_v1_moe, {head_dim: 128, num_experts: 8, moe_topk: [2, 2], num_hidden_layers: 2}, 4952502784]
  - [lfm2, {full_attn_idxs: [2, 5]}, 3000635200]
  - [lfm2_moe, {layer_types: [conv, full_attention], num_hidden_layers: 2}, 249577600]
  - [ministral, {head_dim: 128}, 7241732096]
  - [nemotron, {num_key_value_heads: 8}, 15628775424]
