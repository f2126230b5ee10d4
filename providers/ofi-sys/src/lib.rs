//! Bindings to libfabric, loaded at run time.
