# Streams paper, Section 7: streams from a random Markov matrix Ψ, under the three dependence models.
# `opt` is given Ψ. `opt-single` and `opt-per-classifier` are given the simpler model that best fits Ψ.
# The `learned` policies estimate each model from the stream, and `learned` selects among the models.
experiment: sweep-classifiers
format_version: 3

dependence: markov
scenarios: 2500
policies: [first, opt-single, opt-per-classifier, opt, learned-single, learned-per-classifier, learned-markov, learned]
