"""Works out, without running it, what a launch script or manifest gives to libtpu.

There is a reader for each kind of file (`kinds`). It evaluates the file, and returns the jobs that it starts, each
with its environment. Four terms recur:

- origin: a position in the files. Strings are `text.Text`, which keeps one for each character.
- hole: one character that stands for text which only running something would tell. A hole in the flags is reported as
  ``unresolved``. Whatever a reader does not follow must become a hole, never a guess.
- fork: a branch whose condition is unknown; see `reading.Reading`.
- barrier: a launcher, such as ssh, that does not pass its caller's environment on.
"""
