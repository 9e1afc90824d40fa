"""Run the command line as `python -m marginal_abuse`."""

from marginal_abuse.cli import main

if __name__ == "__main__":
    raise SystemExit(main())
