# TriForces: a network with both streams against one as large without, on generated alloys of 29 metals, whose
# labels are made up and not DFT. `hwbed show triforces` lists the sizes. These run it on yours:
#   --set data.train=train.extxyz --set data.test=test.extxyz
#   --set probes.data=molecules.extxyz --set "probes.targets=[gap]"
#   --set network=mace, or network=mine.py:name
study: triforces
seed: 0
repeats: 6
