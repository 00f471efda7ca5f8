"""What the writers of all formats share.

A writer canonicalizes the graph, legalizes it into its format's operators, and serializes those.

| Module         | Job                                                                       |
|----------------|---------------------------------------------------------------------------|
| `ends`         | Changes the inputs and outputs: their layout, their types, and the state. |
| `constants`    | Fixes the values of inputs.                                               |
| `legalize`     | Drives a format's translations, and falls back where it has none.         |
| `operators`    | `FileOp`, which is what translations produce.                             |
| `expansions`   | Operators written with others, for a format that lacks them.              |
| `sizes`        | Computes dynamic dimensions in the file.                                  |
| `geometry`     | Compares ways to describe padding and resizing.                           |
| `quantization` | Prepares quantized weights, biases and clamps.                            |
| `refusals`     | The one error that lists what a format cannot express.                    |
| `names`        | Unique names for tensors.                                                 |
"""
