"""`ulna inspect`: a model's layers, memory and placement, as a report or a drawing."""
