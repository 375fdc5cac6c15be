"""The experiments of the stages paper on multi-stage reject classifiers: `msrc`, `msrc-roc` and `msrc-map`.

Each stage either classifies a row or rejects it to the next stage, which acquires more features. The reject cost δ is
the cost of that acquisition, in units of one misclassification.
"""
