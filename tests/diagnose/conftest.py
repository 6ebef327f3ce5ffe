from tests.cases.scripted import script_engines, small_tracer  # noqa: F401
