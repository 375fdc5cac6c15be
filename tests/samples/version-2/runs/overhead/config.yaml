experiment: overhead
format_version: 2
seed: 0
sizes: [1, 20]
collections: 10
