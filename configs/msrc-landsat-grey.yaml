# Stages paper, Figure 6, with Landsat in place of the private threat data.
# The other settings take their defaults from msrc.yaml.
experiment: msrc
format_version: 3
dataset: landsat-grey
