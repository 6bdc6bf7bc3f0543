# The paper's baseline: the l2 loss, for the 29,000 steps at which it did best. It needs a GPU.
extends: paper
box_loss: l2
box_weight: 0.0001  # The loss is in square pixels; this does the work of the paper's lower learning rate.
steps: 29000
