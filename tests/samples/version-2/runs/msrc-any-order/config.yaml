experiment: msrc
format_version: 2
seed: 0
dataset: null
data: ../table.csv
label: state
stages: [age, blood, scan]
costs: null
prices: null
any_order: true
group: null
header: true
trials: 2
rounds: 50
passes: 10
regulariser: null
all_rows: false
method_file: null
methods: [myopic, centralized]
closeness: 0.01
