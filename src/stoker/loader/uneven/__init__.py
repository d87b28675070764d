"""`uneven="drop"` and `"pad"`: the ranks of a process group end each pass at the same step.

    EvenIterator --> Gate --> scheduler      `iterator.py`, `gate.py`: a batch waits until its step is agreed
         |            |
         |            '--> Agreement --> Board --> the group's store      `agreement.py`, `board.py`
         '--> a copy of the epoch's first batch, to pad with              `spare.py`

A step is a batch's number from the start of the present pass, from 1. `group.py` gives each pass its board.
"""
