"""A node's process: `NAME TOKEN DIRECTORY`, with the packed job on standard input."""

import sys

from acmekit.launch.nodes.host import host

if __name__ == "__main__":
    name, token, directory = sys.argv[1:]
    host(name, token, directory, sys.stdin.buffer.read())
