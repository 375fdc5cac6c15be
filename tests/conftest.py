"""Settings that all tests share."""

from hypothesis import HealthCheck, settings

# Examples are deterministic. There is no deadline, because the first call of a kernel may compile it.
settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=[HealthCheck.too_slow]
)
settings.load_profile("seeded")
