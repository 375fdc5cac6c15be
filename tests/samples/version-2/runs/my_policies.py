POLICIES = {"last": lambda costs, success, transitions, previous: [len(costs) - 1]}
