from tests.support.hosting import open_environments  # noqa: F401
