import sys

from trainkit.cli import command_line

if __name__ == "__main__":
    sys.exit(command_line())
