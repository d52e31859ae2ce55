"""OpenTelemetry spans by the GenAI semantic conventions, read off the transcript as it grows."""

from sekisho.errors import require

require("opentelemetry.trace", "otel")

from sekisho.otel.tracing import Tracing  # noqa: E402

__all__ = ["Tracing"]
