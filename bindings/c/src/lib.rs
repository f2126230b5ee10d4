//! Farside for C and C++.
