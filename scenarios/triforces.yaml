# TriForces: learning curves with and without each stream, frozen probes and retrieval, on generated alloys
# whose labels are EMT's and not DFT. `hwbed show triforces` lists the sizes. These run it on yours:
#   --set data.train=train.extxyz --set data.test=test.extxyz
#   --set probes.data=molecules.extxyz --set "probes.targets=[gap]"
#   --set network=mine.py:name
study: triforces
seed: 0
repeats: 3
