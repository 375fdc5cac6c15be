# Stages paper, Figure 5a: a quantized mixture of two Gaussians.
# The other settings take their defaults from msrc.yaml.
experiment: msrc
format_version: 3
dataset: gaussian
