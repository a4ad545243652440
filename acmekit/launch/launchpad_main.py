"""The process that calls `lp.launch`: `TOKEN`, with the packed context on standard input."""

import sys

from acmekit.distributed import pickling
from acmekit.launch.launchpad import node_program

if __name__ == "__main__":
    import launchpad

    packed = sys.stdin.buffer.read()
    program = node_program(pickling.unpack(packed), sys.argv.pop(), packed)
    # In this terminal Launchpad lets the other nodes run on when one dies, which a restart needs.
    launchpad.launch(program, "local_mp", terminal="current_terminal").wait()
