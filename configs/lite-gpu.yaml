# `lite` with a focus head, distilled from --teacher, on the data of tools/experiments/label_photos.py. It needs a GPU.
extends: lite-wide
required: {teacher: "a checkpoint, such as that of the recipe large, or with null to train without one"}
init: random  # The teacher supplies the ImageNet features.
network_options:
  widths: [32, 48, 96, 128]
  hidden16: [192, 192, 192, 192]
  hidden32: [256, 256, 256, 256]
  neck: [64, 96]
  focus: true
crop_size: 320
face_sizes: [6, 290]
mosaic_prob: 0.75
nested_mosaic_prob: 0.15
oversize_face_prob: 0.03
repeated_tile_prob: 0.012
negative_prob: 0.18
min_face: 5
face_balance: 0.45
learning_rate: 0.0025
weight_decay: 0.03
warmup: 0.01
lr_decay_fraction: 0.9
ema_decay: 0.999
batch_size: 264
echo_factor: 24
echo_buffer_steps: 4364  # 48,000 crops, in about 25 GB of GPU memory.
steps: 40000
validations: 4
val_images: 100
cache_gb: 40
export: false
