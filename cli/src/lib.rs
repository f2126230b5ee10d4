//! The farside command.
