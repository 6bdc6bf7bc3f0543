# The bundled landmark network. To adapt that one to your own labels, add --init bundled --learning-rate 0.0003.
network: landmarks
init: random
augment: true
rotate90_prob: 0.12
min_face: 16
optimizer: muon
learning_rate: 0.005
weight_decay: 0.04
warmup: 0.02
lr_decay_fraction: 0.85
ema_decay: 0.99
batch_size: 128
steps: 10000
validations: 4
val_images: 200
cache_gb: 2
export: true
