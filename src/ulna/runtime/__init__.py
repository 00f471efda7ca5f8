"""What turns a graph into a `Model`, and runs it. Each part imports only those after it.

- `model.py` is the public class, and `engine.py` is what a model's clones share.
- `executing/` checks a call's arguments, picks the code for their sizes, and runs it.
- `compiling/` makes a `Program` from a graph: at load, or in a child process in the background.
- `caching/` keeps programs on disk, and packed weights once, on disk and in memory.
"""
