"""Every use of a private interface of another library. tests/test_internals.py notices when one changes."""
