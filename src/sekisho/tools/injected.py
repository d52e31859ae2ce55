"""The marker for a parameter that the runtime fills in, rather than the model."""


class Injected:
    """The base of `Context`. It has its own module so that reading a signature does not import `Context`."""

    __slots__ = ()
