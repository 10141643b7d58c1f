# A 3D grounding model with each of its two modules removed, on generated rooms; and the relation table.
# `hwbed show tft-dsg` lists the settings. For your own data:
#   --set "data={scans: scannet/scans, train: ScanRefer_filtered_train.json, test: ScanRefer_filtered_val.json}"
#   --set "data={scans: scannet/scans, train: nr3d.csv, test_scenes: scannetv2_val.txt}"
study: tft-dsg
seed: 0
repeats: 3
text_encoder: sentence-transformers/all-MiniLM-L6-v2
training: {steps: 500, batch_size: 32, learning_rate: 0.025}
