"""Every use of a name that another library keeps private, one module a library. tests/compat covers each."""
