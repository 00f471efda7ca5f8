"""`ulna compare`: checking that two runs agree, and locating the cause where they do not."""
