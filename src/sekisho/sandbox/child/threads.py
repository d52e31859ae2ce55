"""Background threads, for both sides."""

import threading
from collections.abc import Callable


def start_thread(name: str, target: Callable[..., object], *arguments: object) -> threading.Thread:
    thread = threading.Thread(target=target, args=arguments, name=f"sekisho-{name}", daemon=True)
    thread.start()
    return thread
