from cryobench.core.bands import DEFAULT_FLAGS, flags_in_force, parse_flags  # noqa: F401
