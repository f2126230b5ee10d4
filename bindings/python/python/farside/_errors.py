"""The exceptions. A wait that runs out of time raises the built-in `TimeoutError`, since nothing has failed."""


class Error(Exception):
    """The base of every error of Farside."""

    remote_untouched: bool = True
    """No byte of the peer changed and it was not notified. If false, any part may have landed."""


class InvalidArgumentError(Error, ValueError):
    """An argument is wrong. Nothing was posted."""


class InvalidTypeError(InvalidArgumentError, TypeError):
    """An argument, or its items, have the wrong type."""


class ClosedError(Error):
    """A region, peer or engine of ours was closed, or was inherited through a fork."""


class StaleError(Error):
    """A descriptor or address belongs to memory or a process that is gone."""


class PeerLostError(Error):
    """The peer died, cannot be reached, or made no progress for the engine's timeout."""


class CancelledError(Error):
    """`Transfer.cancel` stopped the transfer."""


class UnavailableError(Error):
    """A provider or device is missing, or cannot reach the peer."""


class ResourceError(Error):
    """The machine withheld memory, descriptors, threads or a port."""


class ProtocolError(Error):
    """The other side failed to prove the secret, or broke the wire format."""


class TransportError(Error):
    """A device or connection failed the operation."""
