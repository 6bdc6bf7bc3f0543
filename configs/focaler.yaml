# The paper's network and settings, with the Focaler-IoU loss. It needs a GPU.
extends: paper
box_loss: iou
focaler: [0.0, 0.95]
