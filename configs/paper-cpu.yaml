# The paper's network, losses and decoder on a CPU budget: crops, Adam, and the first three stages frozen.
network: vgg16
decoder: ellipse
box_loss: log_iou
frozen_stages: 3
crop_size: 224
face_sizes: [22, 200]
mosaic_prob: 0.35
random_crop_prob: 0.2
min_face: 12
face_balance: 0.5
optimizer: adamw
learning_rate: 0.0001
warmup: 0.03
lr_decay_fraction: 0.8
clip_norm: 10
ema_decay: 0.98
batch_size: 4
minutes: 120
validations: 4
val_images: 40
val_max_size: 512
