# tft-dsg at ScanRefer's size, for a GPU: RoBERTa-base, six decoder layers and 100 epochs, as in MCLN, the
# paper's baseline. The rooms are generated. For ScanRefer itself, copy this file and put in place of `generated`:
#   data: {scans: scannet/scans, train: ScanRefer_filtered_train.json, test: ScanRefer_filtered_val.json}
study: tft-dsg
seed: 0
repeats: 8
text_encoder: FacebookAI/roberta-base
generated: {train: 562, test: 141, points: 50000, sentences: 65}
network: {width: 288, heads: 8, layers: 6, points: 512, text_components: 288}
training: {shared_steps: 38000, steps: 38000, batch_size: 48, learning_rate: 0.001, pretraining_steps: 5000}
