"""A node's process: `NAME TOKEN DIRECTORY`, with the packed context on standard input."""

import sys

from acmekit.system.libraries import importing_libraries

if __name__ == "__main__":
    with importing_libraries():
        from acmekit.launch.nodes.process import run_node

    name, token, directory = sys.argv[1:]
    run_node(name, token, directory, sys.stdin.buffer.read())
