"""Coverage-guided fuzzing of the readers' bytes, with atheris. Its options are libFuzzer's.

    python -m tests.safety.fuzz_readers build/corpus -runs=100000

What is found is written to the current folder.
"""

import importlib
import sys
import warnings
from pathlib import Path

import atheris

# Only what parses is instrumented. The operators' type rules would take most of the time.
with atheris.instrument_imports(include=["ulna.formats"], enable_loader_override=False):
    for name in ("tflite.reader", "tosa.reader", "armnn.reader", "onnx.reader"):
        importlib.import_module(f"ulna.formats.{name}")

    import ulna
    from tests.safety import confinement
    from tests.safety.mutate import SOUND, judged
    from tests.safety.seeds import FORMATS, seeds

found = set()


def read(data):
    try:
        ulna.read(data)
    except Exception as error:
        outcome = judged(error)
        place = outcome.detail.partition(" ")[0]
        if outcome.kind not in SOUND and place not in found:
            Path(f"fault-{len(found)}.bin").write_bytes(data)
            print(f"fault-{len(found)}.bin", *outcome, sep=" | ", flush=True)
            found.add(place)


def main():
    corpus = Path(sys.argv[1])
    if not corpus.exists():
        corpus.mkdir(parents=True)
        for format in FORMATS:
            for n, seed in enumerate(seeds(format)):
                (corpus / f"{n}.{format}").write_bytes(seed.data)
    confinement.cap_memory()
    warnings.simplefilter("ignore")
    atheris.Setup([sys.argv[0], "-max_len=4096", "-timeout=60", *sys.argv[1:]], read)
    atheris.Fuzz()


if __name__ == "__main__":
    main()
