# A 3D grounding model with TFT and DSG, against text-free adapters and handcrafted relations, on generated rooms.
# `hwbed show tft-dsg` lists the settings. For your own data:
#   --set "data={scans: scannet/scans, train: ScanRefer_filtered_train.json, test: ScanRefer_filtered_val.json}"
#   --set "data={scans: scannet/scans, train: nr3d.csv, test_scenes: scannetv2_val.txt}"
study: tft-dsg
seed: 0
repeats: 8
text_encoder: sentence-transformers/all-MiniLM-L6-v2
training: {shared_steps: 700, steps: 300, batch_size: 32, learning_rate: 0.02}
