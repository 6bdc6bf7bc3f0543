format_version: 1
init: random
imagenet_file: null
network: lite
network_options:
  widths: [16, 16, 16, 16]
  hidden16: [16]
  hidden32: [16]
  neck: [16, 16]
decoder: nms
threshold: 0.3
views: {min_pixels: 100000, max_scale: 1.5, max_pixels: 1000000, min_scale: 0.5, 
    largest_face: 64, step: 3.0, zoom: 2.0}
frozen_stages: 0
frozen_statistics: false
classes: []
negatives: null
negative_share: 0.1
crop_size: 96
face_sizes: [12.0, 70.0]
mosaic_share: 0.0
random_share: 0.3
augment: false
stretch: 1.0
covered_share: 0.0
lone_share: 0.0
reuse: 1
core: 0.4
ring: 1.0
min_radius: 0.71
min_face: 0.0
face_balance: 1.0
box_loss: log_iou
focaler: null
box_weight: 1.0
confidence_loss: quality_focal
confidence_weight: 10.0
teacher: null
optimizer: muon
learning_rate: 0.01
momentum: 0.9
weight_decay: 0.0002
warmup: 0.0
decay: 0.5
clip_norm: null
average: 0.0
batch_size: 8
micro_batch: null
steps: 300
epochs: null
minutes: null
seed: 0
validations: 1
val_images: 400
val_max_size: null
save_seconds: 120.0
export: false
device: cpu
mixed_precision: false
compile: cuda
threads: 1
workers: 0
cache_gb: 1.0
