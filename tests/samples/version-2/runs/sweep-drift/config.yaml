experiment: sweep-lambda
format_version: 2
seed: 0
scenarios: 20
inputs: 100
wcet: [0.0, 100.0]
success: [0.0, 1.0]
evaluation: simulate
policy_file: null
policies: [opt, learned]
deadline: null
memory: 30
drift:
  after: 50
  to_lambda: 0.9
lambdas: [0.2, 0.8]
classifiers: [1, 10]
