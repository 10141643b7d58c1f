# A mixture of experts against one controller of equal size, on fixed sets of planar walkers in MuJoCo. Each repeat
# also evolves walkers under the mixture. `hwbed show eco-moe` lists the sizes. For your own bodies, or your demo:
#   --set decoder=mine.py:name --set dimension=6
#   --set demo.latent=mine.npy --set demo.expert=mine.safetensors
study: eco-moe
seed: 0
repeats: 5
fixed_bodies: {sets: 2, bodies: 16, rounds: 48}
