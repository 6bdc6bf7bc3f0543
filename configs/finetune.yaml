# The bundled model, adapted to your own labels. Small steps and frozen statistics keep what it already knows.
init: bundled
threshold: 0.5  # The bundled model's lower one was chosen for its own weights.
frozen_statistics: true
crop_size: 192
face_sizes: [12, 170]
mosaic_share: 0.4
random_share: 0.25
augment: true
core: 0.4
ring: 0.85
min_radius: 0.9
min_face: 5
face_balance: 0.5
confidence_loss: quality_focal
confidence_weight: 5
optimizer: adamw
learning_rate: 0.0002
weight_decay: 0
warmup: 0.05
decay: 0.7
clip_norm: 20
average: 0.99
batch_size: 24
steps: 5000
epochs: 150
validations: 5
val_images: 200
cache_gb: 2
export: true
