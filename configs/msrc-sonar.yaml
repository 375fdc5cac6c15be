# Stages paper, Figure 6, with sonar in place of the private polyp data.
# The other settings take their defaults from msrc.yaml.
experiment: msrc
format_version: 3
dataset: sonar
