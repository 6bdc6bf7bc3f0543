# A large network for `lite-gpu` to learn from. It needs a GPU.
extends: lite-gpu
required: null
init: imagenet
backbone: convnext_tiny.in12k_ft_in1k
optimizer: adamw
learning_rate: 0.0003
warmup: 0.04
clip_norm: 10
ema_decay: 0.99
batch_size: 48
echo_factor: 2
steps: 4000
