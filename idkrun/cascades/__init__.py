"""IDK cascades on arrays: synthesis, temporal dependence, policies and their evaluation.

Section, equation and algorithm numbers refer to the streams paper, "Faster Classification of Time-Series Input
Streams" (ECRTS 2025). The package uses its terms:

- An *IDK classifier* either *succeeds* on an input (returns a class) or returns IDK, "I don't know". `costs[i]` is the
  execution time C_i of classifier i, and `success[i]` is its success probability P_i.
- A *deterministic* classifier always succeeds. A *cascade* runs classifiers in order until one succeeds. The *static*
  cascade is the optimal one for independent inputs.
- Classifiers are *contained* if each succeeds wherever a weaker one does. The *boundary* of an input is then the
  weakest classifier that succeeds on it.
- The *response time* of an input ends at the first success. *Exploration* runs further classifiers afterwards to
  identify the boundary, and the *execution time* includes it.
"""
