"""A process that takes a part's checks one by one, until other workers have taken the rest."""

import json
import pickle
import sys
import traceback
from pathlib import Path

import jax
import pytest

from tests.stress.parts import PARTS
from tests.stress.pool import MARK

_MESSAGE_CHARACTERS = 1500


def report(outcome, **fields):
    print(MARK + json.dumps({"outcome": outcome, **fields}), flush=True)


def claim(path):
    try:
        path.touch(exist_ok=False)
    except FileExistsError:
        return False
    return True


def main(folder):
    part, names, settings = pickle.loads((folder / "job").read_bytes())
    if settings.dry:
        jax.config.update("jax_platforms", "cpu")
    elif jax.default_backend() != "gpu":
        sys.exit("JAX has no GPU. Without one, --dry tries the command itself.")
    for name in names:
        if not claim(folder / f"{name}.taken"):
            continue
        report("begun", name=name)
        try:
            report("passed", name=name, figures=PARTS[part].check(name, settings))
        except pytest.skip.Exception as skipped:  # This GPU has no such kernel.
            report("skipped", name=name, message=str(skipped))
        except Exception as error:
            traceback.print_exc()
            notes = "".join(f"{note}\n" for note in getattr(error, "__notes__", ()))
            message = f"{type(error).__name__}: {str(error)[:_MESSAGE_CHARACTERS]}\n{notes}"
            report("failed", name=name, message=message)
            if "CUDA_ERROR" in str(error) or isinstance(error, jax.errors.JaxRuntimeError):
                return  # The context may be lost.
    report("done")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
