experiment: sweep-containment
format_version: 2
seed: 0
scenarios: 4
inputs: 100
wcet: [0.0, 100.0]
success: [0.0, 1.0]
logged: 3000
classifiers: [1, 10]
correlations: [1.0, 0.8, 0.6, 0.4, 0.2, 0.0]
lambdas: [0.6]
