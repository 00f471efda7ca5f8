"""Coverage-guided fuzzing of the readers' bytes, with atheris. Its options are libFuzzer's.

    python -m tests.safety.fuzz_readers build/corpus -runs=100000

Each new file that was read, or that showed a fault, is then compiled and run between guard pages.
Those files are left in a folder beside the corpus.
"""

import hashlib
import importlib
import multiprocessing
import shutil
import sys
import warnings
from pathlib import Path
from random import Random

_LONGEST = 4096


def fuzz(corpus, kept, options):
    """libFuzzer ends the process, and the readers must be instrumented as they are imported."""
    import atheris

    # Only what parses is instrumented. The operators' type rules would take most of the time.
    with atheris.instrument_imports(include=["ulna.formats"], enable_loader_override=False):
        for name in ("tflite", "tosa", "armnn", "onnx"):
            importlib.import_module(f"ulna.formats.{name}.reader")

    import ulna
    from tests.safety import confinement, seeds, trial

    def read(data):
        try:
            ulna.read(data)
        except Exception as error:
            if trial.judged(error).kind in trial.SOUND:
                return
        if not (corpus / (name := hashlib.sha1(data).hexdigest())).exists():
            (kept / name).write_bytes(data)

    if not corpus.exists():
        corpus.mkdir(parents=True)
        for format in seeds.FORMATS:
            for _, data, _ in seeds.all_seeds(format):
                if len(data) <= _LONGEST:
                    (corpus / hashlib.sha1(data).hexdigest()).write_bytes(data)
    confinement.cap_memory()
    warnings.simplefilter("ignore")
    atheris.Setup([sys.argv[0], f"-max_len={_LONGEST}", "-timeout=60", str(corpus), *options], read)
    atheris.Fuzz()


def main():
    corpus = Path(sys.argv[1])
    kept = corpus.with_name(f"{corpus.name}-read")
    shutil.rmtree(kept, ignore_errors=True)
    kept.mkdir(parents=True)
    fuzzer = multiprocessing.Process(target=fuzz, args=(corpus, kept, sys.argv[2:]))
    fuzzer.start()
    fuzzer.join()

    from tests.safety.seeds import Seed
    from tests.safety.trial import report

    def case(path):
        return Seed("", path.read_bytes(), []), Random(path.name)

    raise SystemExit(report(case, sorted(kept.iterdir())) or fuzzer.exitcode)


if __name__ == "__main__":
    main()
