# Evolves planar walkers in MuJoCo with a mixture of experts, against its baselines and controls, on flat and
# rough ground. `hwbed show eco-moe` lists the sizes. Either of these runs yours alone:
#   --set decoder=mine.py:name --set dimension=6
#   --set demo.latent=mine.npy --set demo.expert=mine.safetensors
study: eco-moe
seed: 0
repeats: 5
