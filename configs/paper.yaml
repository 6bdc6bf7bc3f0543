# UnitBox as published: VGG-16, -ln IoU, SGD on whole WIDER FACE images, no augmentation. It needs a GPU.
network: vgg16
decoder: ellipse
box_loss: log_iou
optimizer: sgd
learning_rate: 0.0003
warmup: 0.03
clip_norm: 20
momentum: 0.9
weight_decay: 0.0002
batch_size: 10
micro_batch: 2
steps: 16000
