"""The part of the `code` check that runs inside a sandbox, where `bundle.py` sends it.

These modules import only each other and the standard library, since a sandbox cannot read the rest of opsd.

A program that reads standard input needs only `loading.py`. A program whose functions are tested runs as two processes,
so that it cannot read or tamper with the tests. Start at `examiner.py`.

- The examiner's process holds the tests (`examiner.py`) and compares results (`results.py`).
- The program's process loads the program and makes the calls that it is asked for (`host.py`).
- They talk over a pipe (`channel.py`), whose examiner's end is `connection.py`. Plain data crosses it as a copy
  (`copies.py`), and any other object of the program's is represented by a proxy (`remote.py`).
"""
