# Stages paper, Figure 3: complementary sensors, where a margin threshold rejects the wrong rows.
# The other settings take their defaults from msrc.yaml.
experiment: msrc
format_version: 3
dataset: complementary
