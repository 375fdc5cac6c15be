experiment: msrc-map
format_version: 2
seed: 0
dataset: null
data: ../table.csv
label: state
stages: [age, blood, scan]
costs: null
prices: null
any_order: false
group: null
header: true
trials: 2
rounds: 5
passes: 2
regulariser: null
all_rows: false
deltas: [0.0, 0.05, 0.3]
