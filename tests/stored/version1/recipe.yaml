network: lite
init: random
network_options: {widths: [16, 16, 16, 16], hidden16: [16], hidden32: [16], neck: [16, 16]}
decoder: nms
threshold: 0.3
views: {min_pixels: 100000, max_scale: 1.5, max_pixels: 1000000, min_scale: 0.5, largest_face: 64, step: 3, zoom: 2}
crop_size: 96
face_sizes: [12, 70]
core: 0.4
confidence_loss: quality_focal
optimizer: muon
learning_rate: 0.01
decay: 0.5
batch_size: 8
steps: 300
validations: 1
threads: 1
workers: 0
device: cpu
mixed_precision: false
