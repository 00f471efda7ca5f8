"""Compare the LLVM IR, WGSL and packed constants that two versions of Ulna generate.

| File | Job |
|---|---|
| `__main__.py` | The command: runs the recorders and prints the differences. |
| `cases.py` | What is compared: each model, for each target, with each set of options. |
| `graphs.py` | Small built-in models that reach every kind of kernel. |
| `versions.py` | A commit's or the working tree's source, and its cached listings. |
| `recorder.py` | The process that imports one version of Ulna and writes its listings. |
| `machines.py` | The simulated CPUs and GPUs. |
| `listing.py` | The normalized text that is compared. |

Only `recorder.py` imports Ulna, and it keeps to the documented API, so that any two commits can be
compared. Everything else is intercepted where Ulna calls the system, llvmlite or wgpu.
"""
