experiment: sweep-classifiers
format_version: 2
seed: 0
scenarios: 20
inputs: 100
wcet: [0.0, 100.0]
success: [0.0, 1.0]
evaluation: simulate
policy_file: ../my_policies.py
policies: [first, skip, opt, last]
deadline: 200.0
memory: null
drift: null
sizes: [2, 4]
dependence: per-classifier
lambda_range: [0.0, 1.0]
