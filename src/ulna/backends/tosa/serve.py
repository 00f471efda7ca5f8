"""The worker's program. It may run in another environment, so it imports nothing of Ulna's.

It first sends why it cannot work, or None. Then it answers each `(file, inputs)` with
`(outputs, status)`, all as pickled bytes and text.
"""

import os
import pickle
import sys


def main() -> None:
    # The reference model prints, so replies get a stream of their own.
    replies = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)

    def reply(message: object) -> None:
        pickle.dump(message, replies)
        replies.flush()

    try:
        import numpy as np
        from tosa_tools import tosa_reference_model
    except ImportError as error:
        reply(str(error))
        return
    reply(None)
    while sys.stdin.buffer.peek(1):  # type: ignore[union-attr]
        file, inputs = pickle.load(sys.stdin.buffer)
        try:
            arrays = [np.frombuffer(data, np.uint8) for data in inputs]
            outputs, status = tosa_reference_model.run(file, arrays)
            reply(([output.tobytes() for output in outputs], status.name))
        except (RuntimeError, ValueError) as error:
            reply(([], str(error)))


if __name__ == "__main__":
    main()
