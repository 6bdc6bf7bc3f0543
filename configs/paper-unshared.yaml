# The paper's best detector: the confidence and box branches each have a trunk. It needs a GPU.
extends: paper
network_options: {shared: false}
