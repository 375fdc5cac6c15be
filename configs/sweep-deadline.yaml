# Beyond Figure 6: a hard deadline. `opt-static` uses the paper's pool, and `opt` optimizes it for the dependence.
experiment: sweep-lambda
format_version: 3

deadline: 200
policies: [first, boundary, skip, opt, opt-static, oracle]
