# Beyond Figure 6: the cost of estimating the dependence online (learned), and of not exploring (no-explore).
experiment: sweep-lambda
format_version: 3

lambdas: {start: 0, stop: 0.9, step: 0.1}
scenarios: 2500
policies: [first, opt, learned, no-explore, oracle]
