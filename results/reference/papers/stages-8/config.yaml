experiment: msrc-map
format_version: 3
seed: 0
dataset: landsat-grey-3
data: null
label: null
stages: null
costs: null
prices: null
any_order: false
group: null
header: true
trials: 7
rounds: 50
passes: 10
regulariser: null
all_rows: false
deltas: [0.0, 0.005, 0.015, 0.04, 0.1, 0.2, 0.3, 0.4, 0.5]
