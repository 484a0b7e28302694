"""`python -m firesteel` is the `firesteel` command."""

from firesteel.cli import main

if __name__ == "__main__":
    main()
