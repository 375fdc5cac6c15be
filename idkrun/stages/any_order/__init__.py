"""Dynamic feature selection (active feature acquisition), for `order="any"`. Start with `method.py`.

Here a *stage* is a feature group with one acquisition cost, and each row may acquire the stages in a different order.
"""
