# The bundled network on a CPU, from a trained `lite`. A narrower one grows to this size.
extends: lite
required: {init: "a trained lite, such as bundled: this network is too wide for ImageNet's weights"}
network_options:
  widths: [32, 48, 128, 192]
  hidden16: [320, 320, 320, 320]
  hidden32: [512, 512, 512, 512]
  neck: [64, 128]
threshold: 0.45
pyramid: {max_pixels: 40000, min_scale: 0.4, max_scale: 2, min_face_size: 28, max_face_size: 180, proposal_threshold: 0.17, region_margin: 14}
crop_size: 256
face_sizes: [6, 190]
mosaic_prob: 0.8
negative_prob: 0.2
aspect_jitter: 1.2
occlusion_prob: 0.2
background_mask_prob: 0.08
blur_prob: 0.25
rotate90_prob: 0.1
max_enlargement: 3
min_visible: 0.3
min_face: 3
learning_rate: 0.0003
weight_decay: 0.02
warmup: 0.02
lr_decay_fraction: 0.98
ema_decay: 0.99
batch_size: 48
steps: 2389
