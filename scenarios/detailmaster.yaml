# DetailMaster on a CPU: what a 77-token window loses, for a faultless generator and an exact judge.
# `hwbed show detailmaster` lists the settings. These use the paper's judge, which needs a GPU of 24 GB:
#   --set benchmark=DetailMaster_mini_benchmark.json --set "images=[before, after]"
#   --set validation.scenes=40
#   --set construction.captions=captions.csv
study: detailmaster
seed: 0
