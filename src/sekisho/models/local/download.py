"""The script that downloads a hub model: `download.py REPOSITORY settings|weights`. It prints a `Download` as JSON.

With `settings` it fetches only the small files, and asks for the size of the rest.
"""

import json
import signal
import sys
from pathlib import Path

SETTINGS = ["*.json", "*.jinja"]
WEIGHTS = ["*.safetensors"]
UNWANTED = ["*/*", "consolidated*"]  # Other copies of the same weights.


def download(repository: str, with_weights: bool) -> dict[str, object]:
    from huggingface_hub import errors, snapshot_download
    from huggingface_hub.utils.tqdm import disable_progress_bars

    if with_weights:
        folder = snapshot_download(repository, allow_patterns=SETTINGS + WEIGHTS, ignore_patterns=UNWANTED)
        return {"folder": folder, "missing_bytes": 0}
    disable_progress_bars()
    folder = snapshot_download(repository, allow_patterns=SETTINGS, ignore_patterns=UNWANTED)
    try:
        files = snapshot_download(repository, allow_patterns=WEIGHTS, ignore_patterns=UNWANTED, dry_run=True)
    except errors.DryRunError:  # The hub is out of reach, which is no matter if the weights are here already.
        if not any(Path(folder).glob("*.safetensors")):
            raise
        files = []
    return {"folder": folder, "missing_bytes": sum(file.file_size or 0 for file in files if file.will_download)}


if __name__ == "__main__":
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    try:
        print(json.dumps(download(sys.argv[1], with_weights=sys.argv[2] == "weights")))
    except Exception as error:
        print(
            "it is no folder, and could not be downloaded. Check the name and the network; a gated model needs "
            f"HF_TOKEN. The hub's client said: {error}"
        )
        sys.exit(1)
