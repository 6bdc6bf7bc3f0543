"""The `unitbox` executable. These process-wide settings shorten its start and exit; a library must not make them."""

import gc
import os
import sys


def run_command_line() -> None:
    if sys.argv[1:2] == ["detect"]:
        # Detection makes no large BLAS call, and OpenBLAS's threads would spin on every core after NumPy's import.
        os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    gc.disable()  # Imports create many objects and no garbage.
    from unitbox.cli import main

    gc.freeze()
    gc.enable()
    try:
        main(prog_name="unitbox")
    finally:
        # Freezing skips the collections at interpreter exit. PyTorch's extensions would report their objects as leaks.
        if "torch" not in sys.modules:
            gc.freeze()


if __name__ == "__main__":
    run_command_line()
