"""What tells a parameter that the runtime fills in from those that a model does."""


class Injected:
    """The base of `Context`. It is apart so that a signature can be read without importing all that a context knows."""

    __slots__ = ()
