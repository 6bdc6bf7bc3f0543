# A narrower network than the bundled one, from ImageNet weights, on a CPU budget.
network: lite
decoder: nms
threshold: 0.5
pyramid: {max_pixels: 1000000, min_scale: 0.5, max_scale: 2, max_face_size: 128}
crop_size: 192
face_sizes: [9, 170]
mosaic_prob: 0.5
random_crop_prob: 0.15
negative_prob: 0.08
augment: true
center_sampling_ratio: 0.4
ignore_ratio: 0.85
min_radius: 0.9
min_face: 5
face_balance: 0.5
box_loss: log_iou
confidence_loss: quality_focal
confidence_weight: 5
optimizer: muon
learning_rate: 0.004
weight_decay: 0.03
warmup: 0.005
lr_decay_fraction: 0.85
clip_norm: 20
ema_decay: 0.998
batch_size: 32
steps: 48000
val_max_size: 1024
cache_gb: 2
export: true
