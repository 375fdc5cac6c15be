experiment: msrc
format_version: 2
seed: 0
dataset: null
data: ../table.csv
label: state
stages: [age, 'blood,scan']
costs: [0.0, 5.0]
prices: null
any_order: false
group: null
header: true
trials: 2
rounds: 5
passes: 2
regulariser: null
all_rows: false
method_file: null
methods: null
closeness: 0.01
