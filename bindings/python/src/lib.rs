//! Farside for Python.
