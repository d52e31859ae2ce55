"""The script that has the engine quantise a folder: `quantise.py ORIGINAL QUANTIZATION INTO`."""

import os
import signal
import sys

if __name__ == "__main__":
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    original, quantization, into = sys.argv[1:]
    os.environ["MISTRALRS_ISQ_SINGLETHREAD"] = "1"  # On several threads, the engine can deadlock as it writes.
    os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stderr.fileno())  # It draws bars of its own.
    try:
        import mistralrs

        which = mistralrs.Which.Plain(model_id=original, write_uqff=os.path.join(into, "model.uqff"))
        mistralrs.Runner(which, in_situ_quant=quantization, token_source="none")  # type: ignore[arg-type]
    except BaseException as error:  # A panic in the engine is no Exception.
        print(error)
        sys.exit(1)
