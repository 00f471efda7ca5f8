"""The worker process. It may run in another Python environment, so it does not import Ulna.

Messages are pickled, on the standard streams. The first is None, or the reason why the reference
model cannot be imported. Then each request `(file, inputs)` gets the reply `(outputs, status)`,
where the file and the tensors are bytes and the status is text.
"""

import os
import pickle
import sys


def main() -> None:
    # The reference model prints to standard output, so send that to standard error, and reply on a
    # copy of the original stream.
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
