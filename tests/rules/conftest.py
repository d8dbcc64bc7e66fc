from tests.support import without_native_kernels  # noqa: F401  (it applies itself)
