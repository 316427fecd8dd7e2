"""`python -m ortgrad`."""

from ortgrad.cli import main

raise SystemExit(main())
