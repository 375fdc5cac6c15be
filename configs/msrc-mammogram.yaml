# Stages paper, Figure 5b: mammograms.
# The other settings take their defaults from msrc.yaml.
experiment: msrc
format_version: 3
dataset: mammogram
