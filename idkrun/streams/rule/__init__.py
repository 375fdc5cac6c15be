"""The decision rule: it consumes one model output at a time and selects the next model. Start at `state_machine`.

docs/streams-method.md describes the method. Saved policies depend on the semantics of every kernel here, so a change
of behavior needs a new policy format version. The kernels allocate no memory, which lets `_nrt=False` disable numba's
reference counting.

Kernel parameters have the same meaning throughout the package:

    rule: One `RULE_DTYPE` record, the read-only parameters of the policy.
    state: One `STREAM_STATE_DTYPE` record, the mutable state of one stream.
    monitor: One `MONITOR_STATE_DTYPE` record, the mutable drift monitor state that all streams share.
    scratch: Work space from `create_scratch_buffer`.
"""
